"""The page's style sheet. The colours are Okabe and Ito's, which stay apart for colour-blind readers."""

STYLE = """
:root { color-scheme: light dark; --ink: #1b1f24; --dim: #59636e; --rule: #d8dee4; --paper: #fff; --panel: #f4f6f8 }
.c0 { --c: #0072b2; --on: #fff } .c1 { --c: #d55e00; --on: #fff } .c2 { --c: #009e73 } .c3 { --c: #cc79a7 }
.c4 { --c: #e69f00 } .c5 { --c: #56b4e9 } .c6 { --c: #8e63ce } .c7 { --c: #b5a800 }
.g0 { --c: #ccd3da } .g1 { --c: #6e7781; --on: #fff }
@media screen and (prefers-color-scheme: dark) {
  :root { --ink: #e6e9ec; --dim: #9aa4af; --rule: #363d45; --paper: #14181d; --panel: #1e242b }
  .c0 { --c: #2f8fd0 } .g0 { --c: #aab3bc } .g1 { --c: #59636e }
}
body { margin: 0 auto; padding: 24px 20px; max-width: 940px; background: var(--paper); color: var(--ink);
  font: 15px/1.5 system-ui, sans-serif; overflow-wrap: anywhere; print-color-adjust: exact }
h1 { font-size: 19px; line-height: 1.4; font-weight: 600; margin: 6px 0 }
header { border-left: 4px solid var(--dim); padding-left: 14px; margin: 10px 0 14px } header p { margin: 4px 0 }
header.missed { border-color: #d55e00 } header.met { border-color: #009e73 }
.warning { background: var(--panel); padding: 6px 10px; border-radius: 6px }
h2 { font-size: 17px; margin: 30px 0 10px; padding-top: 12px; border-top: 1px solid var(--rule); break-after: avoid }
p, ul { margin: 8px 0 } ul { padding-left: 20px } li { margin: 3px 0 }
code { background: var(--panel); padding: 1px 5px; border-radius: 4px; font-size: 13px }
.dim { color: var(--dim); font-size: 13px }
.tiles { display: grid; grid-template-columns: repeat(auto-fill, minmax(200px, 1fr)); gap: 10px; margin-top: 14px }
.tiles > div { background: var(--panel); padding: 10px 12px; border-radius: 6px } .tiles strong { font-size: 22px }
.charts { display: grid; grid-template-columns: repeat(auto-fill, minmax(300px, 1fr)); gap: 0 20px }
@media (min-width: 700px) { .charts { grid-template-columns: 1fr 1fr } }
figure { margin: 10px 0; break-inside: avoid } figcaption { font-weight: 600; font-size: 14px }
svg { width: 100%; display: block } text { fill: var(--dim); font-size: 11px } .grid { stroke: var(--rule) }
.line, .dots { fill: none; stroke: var(--c); stroke-width: 1.8; stroke-linecap: round; stroke-linejoin: round }
.dots { stroke-width: 4.5 }
.legend { font-size: 13px; display: flex; flex-wrap: wrap; gap: 0 14px; margin-top: 4px }
.legend i { display: inline-block; width: 10px; height: 10px; margin-right: 5px; background: var(--c) }
.bars { display: grid; grid-template-columns: max-content 1fr; gap: 6px 12px; font-size: 14px; align-items: center }
.bar { display: flex; height: 24px; background: var(--panel) }
.bar span { background: var(--c); color: var(--on, #000); font-size: 12px; line-height: 24px; text-align: center;
  overflow: hidden; white-space: nowrap }
.wide { overflow-x: auto; margin: 12px 0 } tr { break-inside: avoid }
table { border-collapse: collapse; width: 100%; min-width: 660px; font-size: 14px; font-variant-numeric: tabular-nums }
th, td { padding: 4px 8px; text-align: right; white-space: pre; vertical-align: top;
  border-bottom: 1px solid var(--rule) }
th { color: var(--dim); font-weight: 600 } .t { text-align: left; white-space: normal; overflow-wrap: normal }
.t:first-child { padding-left: 0; width: 24% } .part { padding-left: 14px }
td p { margin: 0; overflow-wrap: anywhere }
.cards { margin: 12px 0 } .cards table { min-width: 0 } .cards .t { overflow-wrap: break-word }
@media (max-width: 700px) {
  .cards thead, .cards td:empty { display: none }
  .cards table, .cards tbody, .cards tr { display: block }
  .cards tr { padding: 6px 0; border-bottom: 1px solid var(--rule) }
  .cards td, .cards td.t { display: block; width: auto; border: 0; padding: 1px 0; text-align: left;
    white-space: normal; overflow-wrap: anywhere }
  .cards td:first-child { font-weight: 600 } .cards td p { font-weight: 400 }
  .cards td + td::before { content: attr(data-title) ": "; color: var(--dim) }
  .bars { grid-template-columns: 1fr }
  .tiles { grid-template-columns: 1fr 1fr }
}
"""
