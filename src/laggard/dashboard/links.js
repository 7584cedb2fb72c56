// Opens a link to one of the pages in place, as Back and Forward do. Loading the app again would take seconds.
window.laggardOpens ??= (event) => {
  const link = event.target.closest?.('a[href^="./"]');
  if (!link || event.button || event.ctrlKey || event.metaKey || event.shiftKey || event.altKey) return;
  event.preventDefault();
  history.pushState({}, "", link.href);
  dispatchEvent(new PopStateEvent("popstate"));
  document.querySelector('[data-testid="stMain"]')?.scrollTo(0, 0);
};
document.addEventListener("click", window.laggardOpens, true);
