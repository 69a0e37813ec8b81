#!/usr/bin/env bash
# pgbench's own scripts in each protocol, after which its books must balance.
set -euo pipefail

psql -Xq -v ON_ERROR_STOP=1 <<'END'
create table pgbench_branches (bid int primary key, bbalance int, filler text);
create table pgbench_tellers (tid int primary key, bid int, tbalance int, filler text);
create table pgbench_accounts (aid int primary key, bid int, abalance int, filler text);
create table pgbench_history (tid int, bid int, aid int, delta int, mtime timestamp, filler text);
END
pgbench --initialize --init-steps=g --quiet 2>pgbench.txt || (cat pgbench.txt >&2 && false)
for protocol in simple extended prepared; do
  pgbench --no-vacuum --client=4 --transactions=25 --max-tries=100 --protocol=$protocol \
    --builtin=tpcb-like --builtin=simple-update --builtin=select-only >pgbench.txt
  grep -q 'processed: 100/100' pgbench.txt
done
[[ $(psql -XAt -c 'select (select sum(abalance) from pgbench_accounts) = (select sum(delta) from pgbench_history),
  (select sum(tbalance) from pgbench_tellers) = (select sum(bbalance) from pgbench_branches)') == 't|t' ]]
