// Links, drags and the live refresh all open an address, as Back and Forward do, so the URL alone holds the view.
// Streamlit's own timer and selections race: a refresh that waits behind a drag brings the old URL back.
window.laggard ??= (() => {
  const LEAST_DRAG_PX = 8;
  const TYPING_S = 60; // A refresh would undo what was typed into a box, so it waits this long after the last key.
  const app = document.querySelector(".stApp");
  let busyAt = performance.now();
  let pressed = false;
  let drag = null;

  function redraw() {
    busyAt = performance.now();
    dispatchEvent(new PopStateEvent("popstate"));
  }

  function open(href) {
    history.pushState({}, "", href);
    redraw();
  }

  function follow(href) {
    open(href);
    document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
  }

  function followLink(event) {
    const link = event.target.closest?.('a[href^="./"]');
    if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
    event.preventDefault();
    follow(link.href);
  }

  function followBar({ points: [{ customdata }] }) {
    if (typeof customdata === "string" && customdata.startsWith("./")) follow(customdata);
  }

  // A drag keeps the axis as it was at its start, so it holds even if the chart is drawn anew under it.
  function press(event) {
    if (!event.isPrimary) return;
    pressed = !event.button;
    const chart = event.target.closest?.(".js-plotly-plot");
    if (!pressed || !chart || !event.target.matches(".nsewdrag")) return;
    chart.removeListener("plotly_click", followBar);
    chart.on("plotly_click", followBar);
    if (!chart.layout.meta?.span_ms) return;
    const band = Object.assign(document.createElement("div"), { className: "dragged" });
    drag = { band, span: chart.layout.meta.span_ms, box: event.target.getBoundingClientRect(), x: event.clientX };
    document.body.append(band);
  }

  function edges({ clientX }) {
    return [drag.x, Math.min(Math.max(clientX, drag.box.left), drag.box.right)].sort((a, b) => a - b);
  }

  function move(event) {
    if (pressed && !event.buttons) release(event); // A menu or another window took the release.
    if (!drag) return;
    const [left, right] = edges(event);
    drag.band.style.cssText = `left:${left}px;width:${right - left}px;top:${drag.box.top}px;height:${drag.box.height}px`;
  }

  // A swipe up or down ends with `pointercancel`, as the browser takes it over to scroll.
  function release(event) {
    pressed = false;
    busyAt = performance.now();
    if (!drag) return;
    const [left, right] = edges(event);
    const { band, box, span } = drag;
    band.remove();
    drag = null;
    if (event.type !== "pointerup" || right - left < LEAST_DRAG_PX) return;
    const at = (x) => span[0] + ((span[1] - span[0]) * (x - box.left)) / box.width;
    const url = new URL(location);
    url.searchParams.set("from", Math.floor(at(left)));
    url.searchParams.set("to", Math.ceil(at(right)));
    open(url);
  }

  // At any address, the gate answers with the login form once the session has ended.
  async function askForLogin() {
    const answer = await fetch(location, { method: "HEAD", cache: "no-store" }).catch(() => null);
    if (answer?.status === 401) location.reload();
  }

  function tick() {
    const refreshS = document.querySelector(".drawn")?.dataset.refreshS;
    const quietS = document.activeElement?.matches("input[type=text]") ? TYPING_S : refreshS;
    if (app.dataset.testConnectionState !== "CONNECTED") askForLogin();
    else if (pressed || app.dataset.testScriptState !== "notRunning") busyAt = performance.now();
    else if (refreshS && !document.hidden && performance.now() - busyAt > quietS * 1000) redraw();
  }

  const listeners = { click: followLink, pointerdown: press, pointermove: move, pointerup: release, pointercancel: release };
  for (const [type, listener] of Object.entries(listeners)) document.addEventListener(type, listener, true);
  document.addEventListener("keydown", () => (busyAt = performance.now()), true);
  return setInterval(tick, 500);
})();
