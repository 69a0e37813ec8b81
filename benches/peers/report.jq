# Turns the drivers' samples into figures, and the figures into Markdown tables.

# Each work, in the order shown, with how many times better than the best peer wasmgrid aims to be.
def goals: {
  broadcast: 50, partitions: 50, pull: 10, star_sql: 20, load: 10, startup: 10, memory: 8,
  call_latency: 3, call_throughput: 2.5, get_latency: 4, put_latency: 2.5, get_throughput: 4, put_throughput: 4,
  transfer_latency: 2, transfer_throughput: 4, transaction_latency: 2, transaction_throughput: 2,
  hot_transfer_latency: 2, hot_transfer_throughput: 4, hot_transaction_latency: 2, hot_transaction_throughput: 2,
  feed_throughput: 5
};

def unit:
  if . == "memory" then "MiB" elif endswith("_latency") then "us" elif endswith("_throughput") then "ops/s" else "ms" end;

def median: sort | (.[(length - 1) / 2 | floor] + .[length / 2 | floor]) / 2;

# Joins the lines that several turns gave for one variant.
def pooled:
  group_by([.work, .variant])[]
  | .[0] + {samples: map(.samples[]), p99_us: (map(.p99_us // empty) | if length > 0 then median else null end)};

# A driver's line of samples as a line of the report.
def figure($system):
  {system: $system, version, customers, work, value: (.samples | median), unit: (.work | unit),
   min: (.samples | min), max: (.samples | max), samples: (.samples | length), p99_us, jit_share, variant}
  | with_entries(select(.value != null));

# Lower is better.
def cost: if .unit == "ops/s" then 1 / .value else .value end;

def best_variants: group_by([.system, .customers, .work])[] | min_by(cost);

# Three significant digits, cut and never rounded up, with commas between thousands.
def number:
  if . >= 1000 then floor | tostring | [scan("\\d{1,3}(?=(?:\\d{3})*$)")] | join(",")
  else (if . >= 100 then 1 elif . >= 10 then 10 elif . >= 1 then 100 else 1000 end) as $scale
    | . * $scale + 1e-9 | floor / $scale | tostring
  end;

def shown: "\(.value | number) \(.unit | sub("^us$"; "µs"))";

def progress:
  "  \(.customers) \(.work): \(shown) (\(.variant))"
  + (if .jit_share then ", JIT busy \(.jit_share * 100 | round)%" else "" end);

# For each size and work: the figures by system, and the ratio to the best peer if both sides ran. Valkey
# promises less, and is no peer. The peers' best transfer stands against both our job and our transaction.
def rows:
  . as $figures
  | (map(.customers) | unique[]) as $customers
  | (goals | to_entries[]) as {key: $work, value: $goal}
  | $figures | map(select(.customers == $customers))
  | map(select(.work == (if .system == "wasmgrid" then $work else $work | sub("transaction"; "transfer") end)))
  | select(length > 0)
  | (map({(.system): .}) | add) as $by
  | (map(select(.system == "ignite" or .system == "hazelcast")) | min_by(cost)) as $peer
  | {customers: $customers, work: $work, goal: $goal, by: $by,
     ratio: (if $peer and $by.wasmgrid then ($peer | cost) / ($by.wasmgrid | cost) else null end)};

def line: "| \(join(" | ")) |";

def table($heads; body): ($heads | line), ($heads | map("---") | line), (body | line), "";

def each_system(cell): .by["wasmgrid", "ignite", "hazelcast", "valkey"] | if . then cell else "" end;

def verdict:
  if .ratio == null then "" elif .ratio >= .goal then "met" elif .ratio >= 1 then "missed" else "**lost**" end;

def tables:
  ["wasmgrid", "Ignite", "Hazelcast", "Valkey"] as $systems
  | [rows] | group_by(.customers)[]
  | "### \(.[0].customers | number) customers", "",
    table(["Work"] + $systems + ["Times better", "Goal", "Result"];
      .[] | ["`\(.work)`", each_system(shown), (.ratio | if . then number else "" end), "\(.goal)", verdict]),
    table(["99th percentile"] + $systems;
      .[] | select(any(.by[]; .p99_us)) | ["`\(.work)`", each_system("\(.p99_us / 1000 | number) ms")]),
    table(["Best variant"] + $systems; .[] | ["`\(.work)`", each_system("\(.version): \(.variant)")]);
