// A line chart over rounds. Its path has at most two points for each pixel, however long the history.

function shape(tag, attributes, text = "") {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.textContent = text;
  return node;
}

// Round numbers that enclose the range, about `wanted` steps apart.
function ticks(low, high, wanted, smallest = 0) {
  const rough = Math.max((high - low) / wanted, Math.abs(high) * 1e-3, smallest) || 1;
  const power = 10 ** Math.floor(Math.log10(Math.max(rough, 1e-300)));
  const step = power * [1, 2, 5, 10].find((times) => times * power >= 0.999 * rough);
  const last = Math.ceil(high / step) || +(low === 0), first = Math.min(Math.floor(low / step), last - 1);
  return Array.from({ length: last - first + 1 }, (_, at) => (first + at) * step);
}

// Keeps each pixel's lowest and highest point, so that one bad round in thousands still shows.
function thinned(points, x) {
  const kept = [];
  for (let at = 0; at < points.length; ) {
    const pixel = Math.round(x(points[at][0]));
    let low = points[at], high = low;
    for (; at < points.length && Math.round(x(points[at][0])) === pixel; at++) {
      if (points[at][1] < low[1]) low = points[at];
      if (points[at][1] > high[1]) high = points[at];
    }
    kept.push(...(low === high ? [low] : low[0] < high[0] ? [low, high] : [high, low]));
  }
  return kept;
}

class Chart {
  static COLOURS = ["var(--blue)", "var(--teal)", "var(--violet)"];

  constructor(name) {
    this.legend = element("span", "legend");
    this.svg = shape("svg", { role: "img", "aria-label": `${name} by round` });
    const heading = element("div", "heading", element("h2", "", name), this.legend);
    this.node = element("div", "card chart", heading, this.svg);
    this.svg.onpointermove = (event) => this.point(event.clientX - this.svg.getBoundingClientRect().left);
    this.svg.onpointerleave = () => this.point(null);
  }

  // Each series has a `label`, `points` of [round, value] and perhaps a `colour`.
  draw({ series, format, fromZero, smallest }, lastRound) {
    const { width, height } = this.svg.getBoundingClientRect();
    let low = fromZero ? 0 : Infinity, high = -Infinity;
    for (const { points } of series) {
      for (const [, value] of points) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
    const levels = ticks(low, high, height / 36, smallest), [bottom, top] = [levels[0], levels.at(-1)];
    const left = 12 + 6.5 * Math.max(...levels.map((level) => format(level).length));
    const x = (round) => left + ((round - 1) / Math.max(lastRound - 1, 1)) * (width - left - 8);
    const y = (value) => 6 + ((top - value) / (top - bottom)) * (height - 26);
    const shapes = [];
    for (const level of levels) {
      shapes.push(shape("line", { x1: left, x2: width - 8, y1: y(level), y2: y(level) }));
      shapes.push(shape("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)));
    }
    for (const round of ticks(1, lastRound, width / 70, 1).filter((r) => r >= 1 && r <= lastRound)) {
      shapes.push(shape("text", { x: x(round), y: height - 2, "text-anchor": "middle" }, whole(round)));
    }
    this.series = series.map((one, at) => ({ colour: Chart.COLOURS[at], ...one }));
    for (const { points, colour } of this.series.toReversed()) {
      const path = thinned(points, x).map(([round, value]) => `${x(round).toFixed(1)} ${y(value).toFixed(1)}`);
      const [round, value] = points.at(-1), thin = points.length > width ? "stroke-width:1" : "";
      shapes.push(shape("path", { d: `M${path.join("L")}`, stroke: colour, style: thin }));
      shapes.push(shape("circle", { cx: x(round), cy: y(value), r: 3, fill: colour }));
    }
    this.cursor = shape("line", { class: "cursor", y1: 6, y2: height - 20 });
    this.svg.replaceChildren(...shapes, this.cursor);
    Object.assign(this, { x, format });
    this.point(this.pointer ?? null);
  }

  // The legend gives the values under the pointer, or else the newest.
  point(pointer) {
    this.pointer = pointer;
    const distance = ([round]) => Math.abs(this.x(round) - pointer);
    const nearest = (points) => points.reduce((a, b) => (distance(b) < distance(a) ? b : a));
    const round = pointer === null ? null : nearest(this.series.map(({ points }) => nearest(points)))[0];
    const entries = this.series.map(({ label, points, colour }) => {
      const point = round === null ? points.at(-1) : points.find(([at]) => at === round);
      const swatch = styled(element("i", "swatch"), { background: colour });
      return element("span", "", swatch, label, element("b", "", point ? this.format(point[1]) : "–"));
    });
    fill(this.legend, round && element("span", "", `round ${whole(round)}`), ...entries);
    this.cursor.style.display = round === null ? "none" : "";
    for (const end of ["x1", "x2"]) this.cursor.setAttribute(end, this.x(round ?? 1));
  }
}
