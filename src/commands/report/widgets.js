// Tables and charts. Strings become text nodes, never markup.

const PAGE_SIZE = 12;

function filled(node, attributes, children) {
  for (const [key, value] of Object.entries(attributes)) {
    if (value != null) node.setAttribute(key, value);
  }
  node.append(...children.flat().filter((child) => child || child === 0));
  return node;
}

const html = (tag, attributes = {}, ...children) =>
  filled(document.createElement(tag), attributes, children);
const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** The concise form of each long name. */
const labels = new Map();
const labelOf = (name) => labels.get(name) ?? name;
const nameOf = (name) => html("code", { title: name }, html("bdi", { dir: "ltr" }, labelOf(name)));

/**
 * Shows a page of `items` at a time through `draw`, so that thousands cost no more than a dozen.
 * Returns the controls, and a function to call when the items have been reordered.
 */
function pager(items, draw) {
  const filter = html("input", { type: "search", placeholder: "Filter", "aria-label": "Filter" });
  const [previous, next] = ["Previous", "Next"].map((label) => html("button", {}, label));
  const place = html("small", { role: "status" });
  let start = 0;
  const show = (from) => {
    const wanted = filter.value.toLowerCase();
    const holds = (field) =>
      typeof field === "string" && `${field} ${labelOf(field)}`.toLowerCase().includes(wanted);
    const found = wanted ? items.filter((item) => Object.values(item).some(holds)) : items;
    const end = Math.min(from + PAGE_SIZE, found.length);
    start = from;
    draw(found.slice(start, end));
    place.textContent = end ? `${start + 1}–${end} of ${found.length}` : "Nothing matches";
    previous.disabled = start === 0;
    next.disabled = end === found.length;
  };
  filter.oninput = () => show(0);
  previous.onclick = () => show(start - PAGE_SIZE);
  next.onclick = () => show(start + PAGE_SIZE);
  show(0);
  const controls = html("div", { class: "controls" }, filter, place, previous, next);
  return [items.length > PAGE_SIZE && controls, () => show(0)];
}

/**
 * A sortable table. A column has a `title`, the `value` of a row, and perhaps a `kind`, a way to
 * `show` the value, and the direction that the table is `sorted` in at first.
 */
function table(rows, allColumns) {
  const columns = allColumns.filter((column) => rows.some((row) => column.value(row) != null));
  const cell = (row, { value, kind, show = kind === "name" ? nameOf : String }) =>
    html("td", { class: kind }, value(row) != null && show(value(row)));
  const line = (row) => html("tr", {}, columns.map((column) => cell(row, column)));
  const [items, body] = [[...rows], html("tbody")];
  const [controls, redraw] = pager(items, (page) => body.replaceChildren(...page.map(line)));
  const head = html("tr");
  for (const { title, value, kind, sorted } of columns) {
    const heading = html("th", { class: kind }, html("button", {}, title));
    const sort = (direction) => {
      const sign = direction === "ascending" ? 1 : -1;
      items.sort((a, b) => sign * ((value(a) > value(b)) - (value(a) < value(b))));
      for (const other of head.children) other.ariaSort = null;
      heading.ariaSort = direction;
      redraw();
    };
    heading.onclick = () => sort(heading.ariaSort === "ascending" ? "descending" : "ascending");
    head.append(heading);
    if (sorted) sort(sorted);
  }
  return [html("div", { class: "scroll" }, html("table", {}, html("thead", {}, head), body)), controls];
}

/** Round numbers that enclose `low` to `high`. */
function ticks(low, high) {
  const rough = (high - low || 1) / 5;
  const unit = 10 ** Math.floor(Math.log10(rough));
  const step = [1, 2, 5, 10].map((factor) => factor * unit).find((step) => step >= rough);
  const first = Math.floor(low / step);
  const length = Math.max(Math.ceil(high / step) - first, 1) + 1;
  return Array.from({ length }, (_, i) => (first + i) * step);
}

/**
 * Plots `rows` in order. A series has a `mark` (line, dots or bars), a `title` and the `value` of a
 * row, which may be null. Each is one path, however many rows there are.
 */
function chart(rows, series, { format, describe, height }) {
  const [width, left, top, bottom] = [1000, 58, 10, height - 22];
  const values = series.flatMap(({ value }) => rows.map(value)).filter((value) => value != null);
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b), 0));
  const levels = ticks(least, most);
  const pitch = (width - left) / rows.length;
  const x = (index) => (left + (index + 0.5) * pitch).toFixed(1);
  const y = (value) => bottom - ((bottom - top) * (value - levels[0])) / (levels.at(-1) - levels[0]);
  const path = ({ mark, value }) => {
    const points = rows.flatMap((row, i) => (value(row) == null ? [] : [[x(i), y(value(row))]]));
    const [stroke, step] = {
      line: [null, (point, i) => `${i ? "L" : "M"}${point}`],
      dots: [Math.min(Math.max(pitch, 3), 7), (point) => `M${point}h0`],
      bars: [Math.min(Math.max(0.7 * pitch, 1), 40), (point) => `M${point}V${bottom}`],
    }[mark];
    return svg("path", { class: mark, "stroke-width": stroke, d: points.map(step).join("") });
  };
  const label = (text, x, y, anchor) => svg("text", { x, y, "text-anchor": anchor }, text);
  const cursor = svg("path", { class: "cursor" });
  const plot = svg(
    "svg",
    { viewBox: `0 0 ${width} ${height}`, role: "img", "aria-label": series.map((s) => s.title) },
    levels.map((level) => svg("path", { class: "rule", d: `M${left},${y(level)}H${width}` })),
    levels.map((level) => label(format(level), left - 8, y(level) + 4, "end")),
    label("first layer", left, height - 5, "start"),
    label("last layer", width, height - 5, "end"),
    series.map(path),
    cursor,
  );
  const readout = html("small", { class: "readout" }, "Point at the chart to name a layer.");
  plot.onpointermove = ({ clientX }) => {
    const box = plot.getBoundingClientRect();
    const at = Math.floor((((clientX - box.left) * width) / box.width - left) / pitch);
    const index = Math.min(Math.max(at, 0), rows.length - 1);
    cursor.setAttribute("d", `M${x(index)},${top}V${bottom}`);
    const row = rows[index];
    readout.textContent = `${describe(row)} · ${row.operator} ${labelOf(row.name)}`;
  };
  const keys = series.map(({ mark, title }) => html("span", { class: mark }, title));
  return [series.length > 1 && html("div", { class: "legend" }, keys), plot, readout];
}

/** A histogram with logarithmic heights, as it is the thin tails that decide a range. */
function histogram({ name, span, counts, chosen }) {
  const [low, high] = [Math.min(span[0], chosen[0]), Math.max(span[1], chosen[1])];
  const x = (value) => (100 * (value - low)) / (high - low || 1);
  const edge = (bin) => span[0] + ((span[1] - span[0]) * bin) / counts.length;
  const tallest = Math.log1p(Math.max(...counts, 1));
  const bars = (isInside) => {
    const bar = (count, bin) => {
      const [from, to] = [edge(bin), edge(bin + 1)];
      if (!count || isInside !== (to >= chosen[0] && from <= chosen[1])) return "";
      return `M${x(from)},100v${(-96 * Math.log1p(count)) / tallest}H${x(to)}V100z`;
    };
    return svg("path", { class: isInside ? "kept" : "clipped", d: counts.map(bar).join("") });
  };
  const width = x(chosen[1]) - x(chosen[0]);
  const band = svg("rect", { class: "chosen", x: x(chosen[0]), width, height: 100 });
  const interval = (ends) => ends.map((end) => Number((end ?? NaN).toPrecision(3))).join(" to ");
  return html(
    "figure",
    {},
    html("figcaption", {}, nameOf(name)),
    svg("svg", { viewBox: "0 0 100 100", preserveAspectRatio: "none" }, band, bars(true), bars(false)),
    html("small", {}, html("b", {}, interval(chosen)), html("span", {}, `of ${interval(span)}`)),
  );
}
