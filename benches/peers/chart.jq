# Draws the report as SVG: a bar for each work and size, on a logarithmic scale, from 1 (a tie) to the ratio.

include "report";

def text($x; $y; $anchor): "<text x='\($x)' y='\($y)' text-anchor='\($anchor)'>\(.)</text>";

def rect($x; $y; $width; $height; $fill):
  "<rect x='\($x)' y='\($y)' width='\($width)' height='\($height)' fill='\($fill)'/>";

def colour: ["#1f6fb2", "#8fbfe0", "#5b8c5a", "#b5a642"][. % 4];

def chart:
  [rows | select(.ratio)] as $rows
  | ($rows | map(.customers) | unique) as $sizes
  | [goals | keys_unsorted[] | select(. as $work | any($rows[]; .work == $work))] as $works
  | ([1, $rows[].ratio] | min | log10 | floor) as $low
  | ([10, $rows[].ratio, $rows[].goal] | max | log10 | ceil) as $high
  | {width: 760, left: 180, right: 700, top: 64, bar: 13, gap: 10} as $at
  | (($sizes | length) * $at.bar + $at.gap) as $step
  | ($at.top + ($works | length) * $step) as $bottom
  | def x: $at.left + (log10 - $low) / ($high - $low) * ($at.right - $at.left) | round;
  "<svg xmlns='http://www.w3.org/2000/svg' viewBox='0 0 \($at.width) \($bottom + 28)'",
  "  font-family='sans-serif' font-size='12'>",
  rect(0; 0; $at.width; $bottom + 28; "white"),
  ("How many times better wasmgrid is than the better of Apache Ignite and Hazelcast" | text($at.left; 20; "start")),
  ($sizes | to_entries[] | ($at.left + 160 * .key) as $x
    | rect($x; 32; 12; 12; .key | colour), ("\(.value | number) customers" | text($x + 18; 42; "start"))),
  (($at.left + 160 * ($sizes | length)) as $x | rect($x; 30; 2; 16; "#c0392b"), ("goal" | text($x + 8; 42; "start"))),
  (range($low; $high + 1) | pow(10; .)
    | rect(x; $at.top - 6; 1; $bottom - $at.top + 6; if . == 1 then "black" else "#ddd" end),
      (x as $x | "\(number)×" | text($x; $bottom + 16; "middle"))),
  ($works | to_entries[] | .value as $work | ($at.top + .key * $step) as $y
    | ($work | text($at.left - 8; $y + ($step - $at.gap) / 2 + 4; "end")),
      ($rows[] | select(.work == $work) | . as $row | ($sizes | index($row.customers)) as $size
        | ([.ratio, 1] | map(x) | sort) as [$from, $to]
        | ($y + $size * $at.bar) as $y
        | rect($from; $y; $to - $from; $at.bar - 1; $size | colour),
          # A label that would run into the goal's mark goes after it.
          ((.goal | x) as $goal | (if $goal >= $to and $goal < $to + 44 then $goal else $to end) as $after
            | "\(.ratio | number)×" | text($after + 6; $y + 10; "start"))),
      rect(goals[$work] | x - 1; $y - 2; 2; $step - $at.gap + 3; "#c0392b")),
  "</svg>";
