// What this replica's gateway has done: its hit rate, throttled share and money saved.

import { h } from "./dom.js";
import { money, percent, plural, sum } from "./format.js";
import { figure, note, panel, providerLink, shorten, table } from "./widgets.js";

/** As in the Prometheus rule. */
const MOST_THROTTLED = 0.02;

export function gatewayPanel(providers) {
  const served = providers.filter(({ gateway }) => gateway);
  if (served.length === 0) return null;
  const all = figures(served);
  const rows = served.map((one) => ({ name: one.name, ...figures([one]) }));
  const [shown, more] = shorten("gateway", rows.sort((a, b) => b.requests - a.requests), 4);
  const cells = (row) => [providerLink(row.name), row.hitRate, row.throttled, row.saved];
  return panel(
    "gateway",
    "Gateway",
    more,
    h(
      "div.figures",
      figure("hit rate", all.hitRate),
      figure("throttled", all.throttled),
      figure("saved", all.saved),
    ),
    rows.length > 1 && table(["Provider", "Hit rate", "Throttled", "Saved"], shown.map(cells)),
    note(`${plural(all.requests, "request")} to this replica, since it started.`),
  );
}

function figures(providers) {
  const total = (field) => sum(providers, ({ gateway }) => Number(gateway[field]));
  const share = (part, whole) => (whole > 0 ? percent(part / whole) : "–");
  const [hits, throttled, calls] = ["cache_hits", "throttled_calls", "calls"].map(total);
  const level = throttled > calls * MOST_THROTTLED && "warn";
  return {
    requests: total("requests"),
    hitRate: share(hits, hits + total("cache_misses")),
    throttled: h("span.share", { class: level }, share(throttled, calls)),
    saved: money(total("saved_micros")),
  };
}
