//! `CREATE`, `ALTER` and `DROP`.

use wasmgrid_client::{Grid, Role};
use wasmgrid_node::testing::TestCluster;

use crate::lines;

/// Runs a statement from each line. After `=>` come its rows, parted by `;`, or `!` and the SQLSTATE of its failure.
async fn check(grid: &Grid, script: &str) {
    let mut faults = Vec::new();
    for line in script.lines().map(str::trim).filter(|line| !line.is_empty()) {
        let (text, wanted) = line.split_once(" =>").map_or((line, None), |(text, wanted)| (text, Some(wanted.trim())));
        let (got, cause) = match grid.sql(text).fetch().await {
            Ok(rows) => (lines(rows.batch()).join("; "), String::new()),
            Err(error) => (format!("!{}", error.state()), error.to_string()),
        };
        if wanted.map_or(!cause.is_empty(), |wanted| wanted != got) {
            faults.push(format!("{line}\n    gave {got} {cause}"));
        }
    }
    assert!(faults.is_empty(), "{}", faults.join("\n"));
}

async fn on_one_node(script: &str) {
    let cluster = TestCluster::start(1).await;
    check(&cluster.grid(), script).await;
}

#[tokio::test]
async fn the_manuals_tables_are_placed_as_it_says() {
    let (cluster, page) = (TestCluster::start(3).await, include_str!("../../../../docs/tables.md"));
    let (grid, example) = (cluster.grid(), page.split("```sql\n").nth(1).unwrap().split("```").next().unwrap());
    for statement in wasmgrid_model::lexer::split(example).all() {
        grid.sql(statement).execute().await.unwrap();
    }
    let script = "
        insert into customers (name) values ('Ada'), ('Bo') returning id, tier, visits, joined > '2020-01-01' => 1 basic 0 true; 2 basic 0 true
        insert into orders values (1, 1, 2.5), (1, 2, 1.004)
        insert into orders values (3, 1, 1) => !23503
        delete from customers where id = 1 => !23503
        select * from spend => 1 3.50
        select cache_name, column_name from sys.indexes => orders total
        select cache_mode from sys.cache_groups where cache_group_name = 'countries' => REPLICATED";
    check(&grid, script).await;
    let map = grid.refresh().await.unwrap();
    assert_eq!(map.cache_named("orders").unwrap().parent, Some(map.cache_named("customers").unwrap().id));
    for role in [Role::Reader, Role::Writer] {
        let script =
            "create table t (a int) => !42501\ndrop view spend => !42501\nalter table orders drop total => !42501";
        check(&cluster.connect(role).await, script).await;
    }
}

#[tokio::test]
async fn a_column_keeps_its_type_and_default() {
    on_one_node(
        r"
        create table k (id uuid primary key default gen_random_uuid(), s smallint default -1, i int default 2 + 3, r real, n numeric default 1.50, v varchar(2) default 'a''', y bytea default '\xff', d date default '2024-02-29', b bool default 'yes', t timestamp default '2024-01-02 03:04', z text default null) with (partitions = 2)
        insert into k default values
        select s, i, r, n = 1.5, v, y, d, b, t::text, z from k => -1 5 null true a' 0xff 2024-02-29 true 2024-01-02 03:04:00 null
        select string_agg(data_type, ',' order by ordinal_position) from information_schema.columns where table_name = 'k' => uuid,smallint,integer,real,numeric,character varying,bytea,date,boolean,timestamp without time zone,text
        insert into k (s) values (32768) => !22003
        insert into k (i) values (2147483648) => !22003
        insert into k (v) values ('abc') => !22001
        insert into k (id, i) values ('A0EEBC999C0B4EF8BB6D6BB9BD380A11', 7)
        select id, i from k where id = 'a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11' => a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11 7
        create table i (id int generated always as identity (start with 10) primary key, n bigserial) with (partitions = 2)
        insert into i default values returning id, n => 10 1
        insert into i (id) values (1) => !428C9
        create table h (a int, b text) with (partitions = 2)
        insert into h values (1, 'x'), (1, 'x'), (2, null)
        update h set a = a + 10 where b = 'x'
        delete from h where a = 2
        select * from h => 11 x; 11 x
        create table c with (key = 'a', partitions = 1) as select a, count(*) as n, max(b)::varchar(3) from h group by a
        select * from c => 11 2 x
        insert into c values (11, 0, '') => !23505
        create table failed as select 1 / (a - 11) as x from h => !22012
        select * from failed => !42P01
        create table if not exists c as select 1 as other
        select n from c => 2",
    )
    .await;
}

#[tokio::test]
async fn what_cannot_be_enforced_is_refused() {
    on_one_node(
        "
        create table p (id int primary key, n int, unique (id, n)) with (partitions = 1)
        create table r (id int primary key) with (replicated = true)
        create table p (id int) => !42P07
        create table t (a int, a int) => !42701
        create table t (a int, primary key (b)) => !42703
        create table t (a int primary key, b int primary key) => !42P16
        create table t (a int primary key, b text unique) => !0A000
        create table t (a int unique) => !0A000
        create table t (a int check (a > 0)) => !0A000
        create table t (a int, check (a > 0)) => !0A000
        create table t (a int primary key deferrable) => !0A000
        create table t (a int primary key, b int references p) => !0A000
        create table t (a int references p) => !0A000
        create table t (a int primary key references p on delete cascade) => !0A000
        create table t (a int primary key references p (n)) => !42830
        create table t (a int primary key references r) => !0A000
        create table t (a int primary key references t) => !0A000
        create table t (a int primary key references nowhere) => !42P01
        create table t (a int primary key references p) with (allow_orphans = true) => !0A000
        create table t (a char(3)) => !0A000
        create table t (a int[]) => !0A000
        create table t (a jsonb) => !0A000
        create table t (a timestamp(3)) => !0A000
        create table t (a float default random()) => !0A000
        create table t (a int default nextval('s')) => !0A000
        create table t (a date default now() + interval '1 day') => !0A000
        create table t (a int default 'x') => !22P02
        create table t (a varchar(1) default 'ab') => !22001
        create table t (a int generated always as (1) stored) => !0A000
        create table t (a int generated always as identity (increment by 2)) => !0A000
        create table t (a int null not null) => !42601
        create table t (a int) with (fillfactor = 50) => !22023
        create table t (a int) with (partitions = 'many') => !22023
        create table t (a int) without rowid => !0A000
        create table t (a int) partition by range (a) => !0A000
        create temporary table t (a int) => !0A000
        create table other.t (a int) => !3F000
        create table t as delete from p returning id => !0A000
        create unique index on p (n) => !0A000
        create index on p (n) where n > 0 => !0A000
        create index on p ((n + 1)) => !0A000
        create materialized view v as select 1 => !0A000
        create view v as delete from p returning id => !0A000
        create sequence s => !0A000
        alter table p add constraint c check (n > 0) => !0A000
        alter table p add column u int unique => !0A000
        alter table p alter column n type text => !0A000
        alter table p set (partitions = 3) => !0A000
        select count(*) from sys.caches => 2
        create table t (a int not null references p)
        insert into t values (1) => !23503",
    )
    .await;
}

#[tokio::test]
async fn a_kept_plan_follows_every_change_of_its_table() {
    on_one_node(
        "
        create table t (id int primary key, a text, b text) with (partitions = 2)
        insert into t values (1, 'a1', 'b1'), (2, 'a2', null)
        select a from t where id = 1 => a1
        alter table t rename a to c
        select a from t where id = 1 => !42703
        alter table t rename b to a
        select a from t where id = 1 => b1
        alter table t drop column a, add column a text
        select a from t where id = 1 => null
        select * from t where id = 1 => 1 a1 null
        alter table t drop column c, drop column nothing => !42703
        alter table t drop column id => !0A000
        alter table t add column c text => !42701
        alter table t add column if not exists c int, drop column if exists nothing
        alter table t add column n int not null => !23502
        alter table t add column n int not null default 7, add column s uuid default gen_random_uuid()
        alter table t add column i serial => !0A000
        select n, count(distinct s) from t group by n => 7 2
        update t set n = null => !23502
        alter table t alter a set not null => !23502
        alter table t alter n drop not null, alter n set default 8
        insert into t (id) values (3) returning n, a => 8 null
        alter table t rename to u
        select a from t where id = 1 => !42P01
        create table t (id int primary key, a int) with (partitions = 1)
        select a from t where id = 1 =>
        alter table u rename to t => !42P07
        alter table if exists nowhere add column a int
        create index by_c on u (c desc, n)
        create index again on u (c)
        create index on u (n)
        create index by_c on t (a) => !42P07
        create index if not exists by_c on t (a)
        alter table u rename c to d
        drop index by_c
        select column_name from sys.indexes order by 1 => d; n
        drop index again, u_n_idx
        select count(*) from sys.indexes => 0
        drop index again => !42704
        create table child (id int primary key references t)
        insert into t values (1, 1)
        insert into child values (1)
        drop table t, u => !2BP01
        drop table if exists t, nowhere cascade
        insert into child values (2)
        select count(*) from child => 2
        drop table child, u
        drop table u => !42P01
        select count(*) from sys.cache_groups => 0",
    )
    .await;
}

#[tokio::test]
async fn a_view_keeps_its_meaning_and_what_it_needs() {
    on_one_node(
        r#"
        create table t (id int primary key, a int, spare int) with (partitions = 2)
        create table u (k int primary key, z int) with (partitions = 2)
        insert into t values (1, 10, 0), (2, 20, 0)
        insert into u values (1, 5)
        create view whole as select * from t
        create view joined (key, "Sum") as select id, a + 1 from t join u on k = id; -- a comment
        create view top as select sum("Sum") as s from joined
        alter table t add column later int
        alter table u rename z to a
        select * from whole order by id => 1 10 0; 2 20 0
        select s from top => 11
        with t as (select 9 as id, 9 as a) select j.key, t.id from joined j, t => 1 9
        select (select count(*) from whole w where w.a <= t.a) from t order by 1 => 1; 2
        insert into whole values (3, 3, 3) => !42809
        alter table t drop column spare => !2BP01
        alter table u rename k to j => !2BP01
        alter table u rename to w => !2BP01
        alter table t drop column later
        drop table u => !2BP01
        drop view joined => !2BP01
        drop table whole => !42809
        drop view t => !42809
        create table top (a int) => !42P07
        create view whole as select 1 => !42P07
        create view twice as select 1 as a, 2 as a => !42701
        create view lost as select nothing from t => !42703
        create or replace view joined as select id as key from t => !42P16
        create or replace view joined (key, "Sum") as select 1, s::int from top => !42P16
        create or replace view joined (key, "Sum", more) as select id, a, 0 from t
        select s from top => 30
        drop table u
        alter table t drop column spare cascade
        select * from whole => !42P01
        drop table t cascade
        select s from top => !42P01
        drop view if exists top"#,
    )
    .await;
}

#[tokio::test]
async fn views_that_double_at_each_level_are_refused_in_time() {
    let cluster = TestCluster::start(1).await;
    let grid = cluster.grid();
    grid.sql("create view v0 as select 1 as n").execute().await.unwrap();
    for level in 1..20 {
        let text = format!("create view v{level} as select a.n from v{0} a, v{0} b", level - 1);
        if let Err(error) = grid.sql(text).execute().await {
            return assert!(level > 6 && error.message().contains("at most 256"), "{level}: {error}");
        }
    }
    panic!("a view of a million tables was created");
}
