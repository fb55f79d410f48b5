# From the repository's root: docker build -f deploy/Dockerfile -t fedbus .
FROM debian:bookworm-slim
RUN apt-get update \
    && apt-get install -y --no-install-recommends ca-certificates mosquitto python3-venv \
    && rm -rf /var/lib/apt/lists/*
COPY . /usr/src/fedbus
RUN python3 -m venv /opt/fedbus \
    && /opt/fedbus/bin/pip install --no-cache-dir /usr/src/fedbus \
    && install -d -m 1777 /state
ENV XDG_STATE_HOME=/state
USER 1000:1000
ENTRYPOINT ["/opt/fedbus/bin/fedbus"]
