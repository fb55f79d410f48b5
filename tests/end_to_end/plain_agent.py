"""An agent written from docs/protocol.md alone. It imports nothing of Fedbus."""

import json
import math
import secrets
import socket
import time

import msgpack
import numpy as np
import paho.mqtt.client as mqtt
from xxhash import xxh3_128_hexdigest

WINDOW = 128 * 1024
CHUNK = 32 * 1024
PATIENCE = 2.0
HELLO_SECONDS = 60.0


def in_wire_order(tensors):
    return sorted(tensors, key=lambda t: (-np.dtype(t["dtype"]).itemsize, t["dtype"], t["kind"]))


def unpack(tensors, data):
    weights, offset = {}, 0
    for tensor in in_wire_order(tensors):
        dtype = np.dtype(tensor["dtype"]).newbyteorder("<")
        array = np.frombuffer(data, dtype, math.prod(tensor["shape"]), offset)
        weights[tensor["name"]] = array.reshape(tensor["shape"])
        offset += array.nbytes
    return weights


def difference(tensors, new, old):
    """The update's bytes, and the norm of each kind."""
    parts, squares = [], [0.0] * 3
    for tensor in in_wire_order(tensors):
        delta = np.subtract(new[tensor["name"]], old[tensor["name"]], dtype=np.float64)
        parts.append(delta.astype("<f4").tobytes())
        squares[tensor["kind"]] += float(np.sum(delta**2))
    return b"".join(parts), [math.sqrt(square) for square in squares]


class Download:
    def __init__(self, server, blob):
        self.server, self.name, self.size = server, blob["digest"], blob["size"]
        self.data, self.end, self.retry_at = b"", 0, 0.0

    def pull(self):
        start = len(self.data)
        self.end, self.retry_at = min(self.size, start + WINDOW), time.monotonic() + PATIENCE
        return {"name": self.name, "start": start, "end": self.end, "chunk": CHUNK}


class PlainAgent:
    """A context manager. `train(weights, round)` returns new weights and a count of examples."""

    def __init__(self, id, port, train):
        self.released = None  # the weights of the release that it holds
        self.chunks_in = self.chunks_out = 0
        self._id, self._port, self._train = id, port, train
        self._session, self._hello_at = secrets.token_hex(6), math.inf
        self._blobs, self._downloads = {}, {}
        self._invite = self._server = self._release = self._edition = None
        self._announcement, self._update, self._repeat_at = None, b"", math.inf
        self._client = mqtt.Client(mqtt.CallbackAPIVersion.VERSION2, id)
        self._client.on_connect, self._client.on_message = self._on_connect, self._on_message

    def __enter__(self):
        self._client.will_set(*self._status(online=False), retain=True)
        self._client.connect("127.0.0.1", self._port)
        self._client.socket().setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return self

    def __exit__(self, *_):
        self._client.publish(*self._status(online=False, clean=True), retain=True)
        self._client.disconnect()

    def step(self):
        assert self._client.loop(0.05) == mqtt.MQTT_ERR_SUCCESS
        now = time.monotonic()
        if now >= self._hello_at:
            self._hello()
        if now >= self._repeat_at:
            self._announce()
        for download in self._downloads.values():
            if now >= download.retry_at:
                self._pull(download)

    def _status(self, **fields):
        status = {"v": 1, "type": "status", "session": self._session, **fields}
        return f"fedbus/default/status/device/{self._id}", json.dumps(status)

    def _hello(self):
        held = {"released": self._edition} if self._edition else {}
        self._client.publish(*self._status(online=True, **held), retain=True)
        self._hello_at = time.monotonic() + HELLO_SECONDS

    def _send(self, topic, type, **fields):
        payload = msgpack.packb({"v": 1, "type": type, **fields})
        self._client.publish(f"fedbus/default/{topic}/{self._id}", payload)

    def _answer(self, server, invite, level, type, **fields):
        topic = f"round/{invite['round']}/{level}/{server}"
        self._send(topic, type, job=invite["job"], round=invite["round"], **fields)

    def _pull(self, download):
        self._send(f"to/server/{download.server}/device", "pull", **download.pull())

    def _announce(self):
        self._answer(self._server, self._invite, "update", "announcement", **self._announcement)
        self._repeat_at = time.monotonic() + PATIENCE

    def _on_connect(self, client, *_):
        client.subscribe(f"fedbus/default/to/device/{self._id}/server/+")
        client.subscribe("fedbus/default/rollcall/+")
        self._hello()

    def _on_message(self, _client, _data, message):
        payload = message.payload
        fields = json.loads(payload) if payload[:1] == b"{" else msgpack.unpackb(payload)
        if fields["v"] == 1 and (handler := getattr(self, f"_got_{fields['type']}", None)):
            handler(message.topic.rsplit("/", 1)[1], fields)

    def _got_rollcall(self, server, rollcall):
        moment = time.monotonic() + np.random.default_rng().uniform(0, rollcall["spread"])
        self._hello_at = min(self._hello_at, moment)

    def _got_invite(self, server, invite):
        last = self._invite
        if last and last["job"] == invite["job"]:
            order, seen = ((i["ballot"], i["round"]) for i in (invite, last))
            if order < seen:
                return
            if order == seen and server != self._server:
                self._answer(server, invite, "request", "decline", reason="taken")
                return
        if not last or any(last[key] != invite[key] for key in ("job", "round", "duty", "weights")):
            self._announcement, self._repeat_at = None, math.inf
        self._invite, self._server = invite, server
        pulls = [download.pull() for download in self._want(server, invite)]
        self._answer(server, invite, "request", "request", pulls=pulls)
        if self._announcement:
            self._announce()
        self._go_on()

    def _got_delivery(self, server, delivery):
        edition, held = delivery["release"]["edition"], self._edition
        if held is None or edition[0] != held[0] or edition > held:
            self._release = delivery["release"]
            for download in self._want(server, self._release):
                self._pull(download)
            self._go_on()

    def _got_chunk(self, server, chunk):
        download = self._downloads.get(chunk["name"])
        if download is None or chunk["offset"] != len(download.data):
            return
        self.chunks_in += 1
        download.data += chunk["data"]
        if len(download.data) == download.size:
            assert xxh3_128_hexdigest(download.data) == download.name
            self._blobs[download.name] = self._downloads.pop(download.name).data
            self._go_on()
        elif len(download.data) >= download.end:
            self._pull(download)

    def _got_missing(self, server, missing):
        self._downloads.pop(missing["name"], None)

    def _got_pull(self, server, pull):
        if pull["name"] != xxh3_128_hexdigest(self._update):
            return
        topic = f"round/{self._invite['round']}/update/{server}"
        size = min(pull["chunk"], self._invite["chunk"])
        for offset in range(pull["start"], pull["end"], size):
            data = self._update[offset : min(offset + size, pull["end"])]
            self._send(topic, "chunk", name=pull["name"], offset=offset, data=data)
            self.chunks_out += 1

    def _got_receipt(self, server, receipt):
        invite = self._invite
        same = invite and all(receipt[key] == invite[key] for key in ("job", "round"))
        if same and receipt["ballot"] >= invite["ballot"]:
            self._repeat_at = math.inf

    def _want(self, server, offer):
        lacking = [offer[p] for p in ("brief", "weights") if offer[p]["digest"] not in self._blobs]
        downloads = [Download(server, blob) for blob in lacking]
        self._downloads |= {download.name: download for download in downloads}
        return downloads

    def _model(self, offer):
        """The tensors and weights of an invitation or a release, once both have come."""
        brief, data = (self._blobs.get(offer[part]["digest"]) for part in ("brief", "weights"))
        if brief is None or data is None:
            return None
        tensors = msgpack.unpackb(brief)["manifest"]["tensors"]
        return tensors, unpack(tensors, data)

    def _go_on(self):
        if self._invite and not self._announcement and (model := self._model(self._invite)):
            self._perform(*model)
            self._announce()
        if self._release and (model := self._model(self._release)):
            self.released, self._edition, self._release = model[1], self._release["edition"], None
            self._hello()

    def _perform(self, tensors, weights):
        self._announcement = {"scores": {"plain": [0.25, 1]}}
        if self._invite["duty"] == "train":
            trained, examples = self._train(weights, self._invite["round"])
            self._update, norms = difference(tensors, trained, weights)
            blob = {"digest": xxh3_128_hexdigest(self._update), "size": len(self._update)}
            self._announcement |= {"update": blob, "examples": examples, "norms": norms}
