// The sections of the report, in order. Each is left out if it has no data.

const [report, concise] = JSON.parse(document.getElementById("data").textContent);
for (const [name, label] of concise) labels.set(name, label);
const { check } = report;

/** The SQNR that stands for no error at all. */
const EXACT = 99;
const toneOf = (sqnr) => (sqnr >= 20 ? "good" : sqnr >= 10 ? "poor" : "bad");
const decibels = (sqnr) => (sqnr >= EXACT ? "exact" : `${sqnr.toFixed(1)} dB`);
const toned = (sqnr) => html("span", { class: toneOf(sqnr) }, decibels(sqnr));
const percent = (share) => `${share.toFixed(1)}%`;
const digits = (number) => String(Number(number.toPrecision(3)));
const counted = (count, noun) => `${count} ${noun}${count === 1 ? "" : "s"}`;

function metric(count, unit = "") {
  const power = Math.min(Math.floor(Math.log10(Math.max(count, 1) / 0.9995) / 3), 4);
  return `${digits(count / 1000 ** power)} ${["", "k", "M", "G", "T"][power]}${unit}`.trim();
}
const bytes = (count) => metric(count, "B");

const text = (title, key, kind) => ({ title, kind, value: (row) => row[key] });
const number = (title, value, show, sorted) => ({ title, kind: "number", value, show, sorted });
const section = (id, title, lead, ...body) =>
  html("section", { id }, html("h2", {}, title), html("p", {}, lead), ...body);

function headline() {
  if (!check) return [null, "Accuracy was not measured", "Run quantize check with real samples."];
  const basis = `Compared with the original on ${counted(check.samples, "sample")}.`;
  const [gates, missed] = [check.gates, check.gates.filter((gate) => !gate.passed)];
  if (missed.length) return ["bad", `Missed ${missed.length} of ${counted(gates.length, "gate")}`, basis];
  if (gates.length) return ["good", `Passed ${counted(gates.length, "gate")}`, basis];
  const lower = (least, output) => Math.min(least, output.channels?.small?.sqnr_db ?? EXACT);
  const tone = toneOf(check.outputs.reduce(lower, check.sqnr_db));
  const verdict = {
    good: "Close to the original",
    poor: "Noticeably different from the original",
    bad: "Far from the original",
  };
  return [tone, verdict[tone], `${basis} Close means 20 dB or more in every output.`];
}

function figures() {
  const figure = (title, value, detail) =>
    html("div", {}, html("small", {}, title), html("b", {}, value), html("small", {}, detail));
  const { reference_bytes: before, candidate_bytes: after } = report;
  const first = (key) => check?.outputs.find((output) => output[key] != null)?.[key];
  const [accuracy, perplexity] = [first("accuracy"), first("perplexity")];
  const decides = (output) => output.accuracy || output.kl != null || check.outputs.length === 1;
  const chooser = check?.outputs.find((output) => output.agreement != null && decides(output));
  return html(
    "div",
    { class: "figures" },
    figure("Size", bytes(after), `${Math.round((100 * after) / before)}% of ${bytes(before)}`),
    check && figure("SQNR", decibels(check.sqnr_db), "of the worst output"),
    chooser && figure("Same top choice", percent(chooser.agreement), "as the original"),
    accuracy && figure("Accuracy", percent(accuracy.candidate), `from ${percent(accuracy.reference)}`),
    perplexity && figure("Perplexity", digits(perplexity.candidate), `from ${digits(perplexity.reference)}`),
  );
}

function verdict() {
  const [tone, title, lead] = headline();
  const item = (kind, tag, words) => html("li", { class: kind }, html("b", {}, tag), words);
  const gate = ({ name, limit, value, unit, subject, passed }) => {
    const figure = `--${name} ${limit}: ${Number(value.toFixed(2))} ${unit} for ${subject}`;
    const words = name === "same-order" ? `the order of inputs and outputs: ${subject} has moved` : figure;
    return passed ? item("good", "Passed", words) : item("bad", "Missed", words);
  };
  const items = [
    ...(check?.gates ?? []).map(gate),
    ...report.warnings.map((warning) => item("poor", "Warning", warning)),
    ...(check?.notices ?? []).map((notice) => item("note", "Note", notice)),
  ];
  const list = items.length > 0 && html("ul", {}, items);
  return filled(section("verdict", title, lead, figures(), list), { class: tone }, []);
}

function breaches() {
  const rows = report.breaches.map((breach) => ({ ...breach, hurts: breach.hurts.join(", ") }));
  const lead = "These back ends refuse an operator or compute it wrongly, whatever was measured here.";
  const columns = [
    text("Layer", "name", "name"),
    text("Operator", "operator"),
    text("Fails on", "hurts", "prose"),
    text("Why", "reason", "prose"),
  ];
  return rows.length > 0 && section("breaches", "Where it does not run", lead, table(rows, columns));
}

function outputs() {
  const lead =
    "SQNR is the signal's power over the error's: 20 dB is an error a tenth of the signal's size. " +
    "Centered SQNR counts only what varies between samples.";
  const columns = [
    text("Output", "name", "prose"),
    number("SQNR", (output) => output.sqnr_db, toned),
    number("Centered", (output) => output.centered_sqnr_db, decibels),
    number("Small channels", (output) => output.channels?.small?.sqnr_db, toned),
    number("Worst channel", (output) => output.channels?.worst[0]?.sqnr_db, decibels),
    number("Cosine", (output) => output.cosine, (cosine) => cosine.toFixed(5)),
    number("Largest error", (output) => output.largest_error, digits),
    number("Same top choice", (output) => output.agreement, percent),
    number("KL", (output) => output.kl, (kl) => kl.toFixed(4)),
  ];
  return check && section("outputs", "Outputs", lead, table(check.outputs, columns));
}

function errors() {
  const rows = (check?.layers ?? []).map((layer, index) => ({ ...layer, place: index + 1 }));
  const [own, accumulated] = [(row) => row.own_sqnr_db, (row) => row.accumulated_sqnr_db];
  const unlessExact = (value) => (row) => (value(row) < EXACT ? value(row) : null);
  const series = [
    { mark: "line", title: "Accumulated", value: unlessExact(accumulated) },
    { mark: "dots", title: "The layer's own", value: unlessExact(own) },
  ];
  const describe = (row) => `own ${decibels(own(row))} · accumulated ${decibels(accumulated(row))}`;
  const plot = () => chart(rows, series, { format: (db) => `${digits(db)} dB`, describe, height: 250 });
  const lead = "Higher is better. A layer's own SQNR is measured on exact inputs, so the lowest dots are the culprits.";
  const columns = [
    number("#", (row) => row.place),
    text("Layer", "name", "name"),
    text("Operator", "operator"),
    text("Type", "dtype"),
    number("Own", own, toned, "ascending"),
    number("Accumulated", accumulated, decibels),
  ];
  return rows.length > 0 && section("errors", "Error along the layers", lead, plot(), table(rows, columns));
}

function sizes() {
  const rows = report.layers.filter((layer) => layer.bytes > 0);
  const total = rows.reduce((sum, layer) => sum + layer.bytes, 0);
  const series = [{ mark: "bars", title: "Size", value: (row) => row.bytes }];
  const plot = () => chart(rows, series, { format: bytes, describe: (row) => bytes(row.bytes), height: 160 });
  const lead = `Weights and other constants take ${bytes(total)}. The rest is scales, names and structure.`;
  const columns = [
    text("Layer", "name", "name"),
    text("Operator", "operator"),
    text("Activations", "activations"),
    text("Weights", "weights"),
    number("MACs", (row) => row.macs, (macs) => macs > 0 && metric(macs)),
    number("Size", (row) => row.bytes, bytes, "descending"),
  ];
  return rows.length > 0 && section("sizes", "Size by layer", lead, plot(), table(rows, columns));
}

function ranges() {
  const gallery = html("div", { class: "gallery" });
  const [controls] = pager(report.histograms, (page) => gallery.replaceChildren(...page.map(histogram)));
  const lead = "What calibration saw, on a logarithmic scale. The codes cover the shaded range; orange is clipped.";
  return report.histograms.length > 0 && section("ranges", "Ranges of tensors", lead, gallery, controls);
}

function floats() {
  const rows = report.float_operators;
  const columns = [text("Layer", "name", "name"), text("Operator", "operator"), text("Why", "reason", "prose")];
  const lead = `${counted(rows.length, "operator")} did not become integer.`;
  return rows.length > 0 && section("floats", "Left in float", lead, table(rows, columns));
}

function methods() {
  const rows = report.methods.map((method) => ({ ...method, status: method.status.replace("-", " ") }));
  const columns = [text("Method", "name"), text("Outcome", "status"), text("Detail", "detail", "prose")];
  const lead = "Each way of winning accuracy, and whether this file has it.";
  return rows.length > 0 && section("methods", "Methods", lead, table(rows, columns));
}

function samples() {
  const rows = check?.worst_samples ?? [];
  const columns = [
    text("Sample", "source", "name"),
    text("Output", "output", "prose"),
    number("Label", (row) => row.label),
    number("Original's choice", (row) => row.picks?.[0]),
    number("This model's", (row) => row.picks?.[1]),
    number("SQNR", (row) => row.sqnr_db, toned, "ascending"),
  ];
  const lead = "If these have something in common, the calibration data may lack it.";
  return rows.length > 0 && section("samples", "Worst samples", lead, table(rows, columns));
}

document.title = `${report.title} · quantization report`;
const sections = [verdict, breaches, outputs, errors, sizes, ranges, floats, methods, samples];
filled(document.querySelector("main"), {}, [html("h1", {}, report.title), sections.map((draw) => draw())]);
