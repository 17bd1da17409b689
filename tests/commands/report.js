// Uses the page of `large_report` as a reader would, and leaves the outcome on its body.

try {
  const one = (selector) => document.querySelector(selector);
  const all = (selector) => [...document.querySelectorAll(selector)];
  const expect = (holds, what) => {
    if (!holds) throw new Error(what);
  };
  const topLayer = () => one("#errors td.name").textContent;

  const order = all("section").map((section) => section.id);
  expect(order.join() === "verdict,outputs,errors,sizes,ranges,floats,samples", `sections ${order}`);
  expect(topLayer().includes("<img src=x>"), "the worst layer comes first, as text");
  expect(!one("img") && document.title !== "broken", "names are not markup");
  expect(all("*").length < 2000, "the document does not grow with the layers");
  expect(document.documentElement.scrollWidth <= innerWidth, "the page fits its window");

  one("#errors th button").click();
  expect(topLayer() === "block_0/conv", "a heading sorts");
  all("#errors .controls button").at(-1).click();
  expect(topLayer() === "block_12/conv", "there is a next page");

  const filter = one("#ranges input");
  filter.value = "BLOCK_1999";
  filter.dispatchEvent(new Event("input"));
  expect(all("#ranges figure").length === 1, "the filter finds one tensor");
  expect(one("#ranges .clipped").getBBox().width > 0, "clipped values are drawn");

  const plot = one("#errors svg");
  plot.dispatchEvent(new PointerEvent("pointermove", { clientX: plot.getBoundingClientRect().right }));
  expect(one("#errors .readout").textContent.endsWith("block_1999/conv"), "pointing names a layer");

  document.body.dataset.outcome = "passed";
} catch (error) {
  document.body.dataset.outcome = error.message;
}
