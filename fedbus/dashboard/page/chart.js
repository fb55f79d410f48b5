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

// The stretches of points between the rounds that the history lacks. `gaps` has the first of each.
function stretches(points, gaps = []) {
  const found = [[]];
  let next = 0;
  for (const point of points) {
    if (gaps[next] < point[0]) found.push([]);
    while (gaps[next] < point[0]) next++;
    found.at(-1).push(point);
  }
  return found.filter((stretch) => stretch.length);
}

class Chart {
  static COLOURS = ["var(--blue)", "var(--teal)", "var(--violet)", "var(--amber)"];

  constructor(name) {
    this.heading = element("h2", "", name);
    this.legend = element("span", "legend");
    this.svg = shape("svg", { role: "img", tabindex: 0 });
    this.node = element("div", "card chart", element("div", "heading", this.heading, this.legend), this.svg);
    this.round = null; // the one that the legend is about
    this.svg.onpointerdown = this.svg.onpointermove = ({ clientX }) => {
      const distance = (round) => Math.abs(this.x(round) - clientX + left), { left } = this.svg.getBoundingClientRect();
      this.point(this.rounds.reduce((a, b) => (distance(b) < distance(a) ? b : a)));
    };
    this.svg.onpointerleave = ({ pointerType }) => pointerType === "mouse" && this.point(null);
    this.svg.onfocus = () => (this.legend.ariaLive = "polite");
    this.svg.onblur = () => {
      this.legend.ariaLive = null;
      this.point(null);
    };
    this.svg.onkeydown = (event) => {
      const last = this.rounds.length - 1, at = this.round === null ? last + 1 : this.rounds.indexOf(this.round);
      const next = { ArrowLeft: at - 1, ArrowRight: at + 1, Home: 0, End: last }[event.key];
      if (next === undefined) return;
      event.preventDefault();
      this.point(this.rounds[Math.max(0, Math.min(next, last))]);
    };
  }

  // Each series has a `label` and `points` of [round, value]. It may have a `colour`, `gaps`, and the
  // `final` model's value, which is null if that model has none. `kept` is that model's round.
  draw({ name, series, format, fromZero, smallest, kept }, lastRound) {
    const { width, height } = this.svg.getBoundingClientRect();
    if (!width) return; // its view is closed
    let low = fromZero ? 0 : Infinity, high = -Infinity;
    for (const { points } of series) {
      for (const [, value] of points) [low, high] = [Math.min(low, value), Math.max(high, value)];
    }
    const levels = ticks(low, high, height / 36, smallest), [bottom, top] = [levels[0], levels.at(-1)];
    const left = 12 + 6.5 * Math.max(...levels.map((level) => format(level).length));
    const x = (round) => left + ((round - 1) / Math.max(lastRound - 1, 1)) * (width - left - 8);
    const y = (value) => 6 + ((top - value) / (top - bottom)) * (height - 26);
    const upright = (kind, round) => shape("line", { class: kind, x1: x(round), x2: x(round), y1: 6, y2: height - 20 });
    const shapes = [];
    for (const level of levels) {
      shapes.push(shape("line", { x1: left, x2: width - 8, y1: y(level), y2: y(level) }));
      shapes.push(shape("text", { x: left - 8, y: y(level) + 4, "text-anchor": "end" }, format(level)));
    }
    for (const round of ticks(1, lastRound, width / 70, 1).filter((r) => r >= 1 && r <= lastRound)) {
      shapes.push(shape("text", { x: x(round), y: height - 2, "text-anchor": "middle" }, whole(round)));
    }
    if (kept >= 1 && kept < lastRound) shapes.push(upright("kept", kept));
    this.series = series.map((one, at) => ({ colour: Chart.COLOURS[at], ...one }));
    for (const { points, gaps, colour } of this.series.filter(({ points }) => points.length).reverse()) {
      const line = (stretch) => thinned(stretch, x).map(([round, value]) => `${x(round).toFixed(1)} ${y(value).toFixed(1)}`);
      // A stretch of one point is a line from it to itself, which is drawn as a dot.
      const path = stretches(points, gaps).map(line).map((places) => `M${[places[0], ...places].join("L")}`);
      const [round, value] = points.at(-1), thin = points.length > width ? "stroke-width:1" : "";
      shapes.push(shape("path", { d: path.join(""), stroke: colour, style: thin }));
      shapes.push(shape("circle", { cx: x(round), cy: y(value), r: 3, fill: colour }));
    }
    this.cursor = upright("cursor", 1);
    this.svg.replaceChildren(...shapes, this.cursor);
    this.svg.ariaLabel = `${name} by round. The arrow keys go from round to round.`;
    const rounds = [...new Set(series.flatMap(({ points }) => points.map(([round]) => round)))].sort((a, b) => a - b);
    Object.assign(this, { x, format, rounds, kept });
    this.point(rounds.includes(this.round) ? this.round : null);
  }

  // The legend gives that round's values. Without one it gives the final model's, or the newest.
  point(round) {
    this.round = round;
    const entries = this.series.map(({ label, points, colour, final }) => {
      const value = round !== null ? points.find(([at]) => at === round)?.[1] : final === undefined ? points.at(-1)?.[1] : final;
      const swatch = styled(element("i", "swatch"), { background: colour });
      return element("span", "", swatch, label, element("b", "", typeof value === "number" ? this.format(value) : "–"));
    });
    const about = round !== null ? `round ${whole(round)}` : this.kept < this.rounds.at(-1) && `final model, of round ${whole(this.kept)}`;
    fill(this.legend, about && element("span", "", about), ...entries);
    this.cursor.style.display = round === null ? "none" : "";
    for (const end of ["x1", "x2"]) this.cursor.setAttribute(end, this.x(round ?? 1));
  }
}
