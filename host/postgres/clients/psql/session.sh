#!/usr/bin/env bash
# psql's \copy, transactions and Ctrl-C, and logging in with a certificate.
set -euo pipefail

run() {
  psql -XqAt -v ON_ERROR_STOP=1 "$@"
}

same() {
  [[ $1 == "$2" ]] || {
    printf 'got:  %s\nwant: %s\n' "$1" "$2" >&2
    exit 1
  }
}

printf 'id,name,price\n1,"Smith, ""Jo""",1.50\n2,,\n3,"",0.00\n4,"two\nlines",-7.25\n' >in.csv
run <<'END'
create table psql_items (id integer primary key, name text, price numeric(6,2));
\copy psql_items from 'in.csv' csv header
\copy (select * from psql_items order by id) to 'out.csv' with (format csv, header)
copy psql_items (id, name) from stdin;
5	tab\there
6	\N
\.
END
cmp in.csv out.csv
same "$(run -c 'select count(*), count(name), max(length(name)) from psql_items')" '6|4|11'

same "$(
  run <<'END'
begin;
delete from psql_items;
select count(*) from psql_items;
rollback;
start transaction isolation level read committed;
update psql_items set price = price + 1 where id = 1;
commit;
select price from psql_items where id = 1;
END
)" $'0\n2.50'

# Ctrl-C. A job that a script starts in the background ignores it, unless job control is on.
set -m
psql -XqAt -c 'select max(a * b % 1001) from generate_series(1, 1000000) a, generate_series(1, 1000000) b' 2>stopped.txt &
set +m
for _ in {1..300}; do
  [[ $(run -c "select count(*) from sys.calls where what like 'select max(a%'") == 0 ]] || break
  sleep 0.1
done
kill -INT $!
wait $! || true
grep -q 'cancel.* user request' stopped.txt

same "$(PGPASSWORD='' PGUSER=admin PGSSLCERT=$WASMGRID_CREDENTIALS PGSSLKEY=$WASMGRID_CREDENTIALS run -c 'select current_user')" admin
same "$(PGCHANNELBINDING=require PGHOST=127.0.0.1 run -c 'select current_user')" "$PGUSER"
