-- The views of pg_catalog and information_schema. Every name is in lower case, and every table has its schema.

create view pg_catalog.pg_database as
select 5::oid as oid, current_database() as datname, 10::oid as datdba, 6 as encoding, 'c'::"char" as datlocprovider,
    false as datistemplate, true as datallowconn, -1 as datconnlimit, 1663::oid as dattablespace,
    'C' as datcollate, 'C.UTF-8' as datctype, null as daticulocale, null as datcollversion, null::text[] as datacl;

create view pg_catalog.pg_user as
select rolname as usename, oid as usesysid, rolcreatedb as usecreatedb, rolsuper as usesuper, rolreplication as userepl,
    rolbypassrls as usebypassrls, rolpassword as passwd, rolvaliduntil as valuntil, rolconfig as useconfig
from pg_catalog.pg_roles where rolcanlogin;

create view pg_catalog.pg_tables as
select n.nspname as schemaname, c.relname as tablename, pg_get_userbyid(c.relowner) as tableowner,
    null::name as tablespace, c.relhasindex as hasindexes, c.relhasrules as hasrules, c.relhastriggers as hastriggers,
    c.relrowsecurity as rowsecurity
from pg_catalog.pg_class c join pg_catalog.pg_namespace n on n.oid = c.relnamespace where c.relkind = 'r';

create view pg_catalog.pg_views as
select 'public'::name as schemaname, relname as viewname, pg_get_userbyid(relowner) as viewowner,
    pg_get_viewdef(oid) as definition
from pg_catalog.pg_class where relkind = 'v';

create view pg_catalog.pg_matviews as
select schemaname, viewname as matviewname, viewowner as matviewowner, definition from pg_catalog.pg_views where false;

create view pg_catalog.pg_indexes as
select 'public'::name as schemaname, t.relname as tablename, c.relname as indexname, null::name as tablespace,
    pg_get_indexdef(c.oid) as indexdef
from pg_catalog.pg_index i
    join pg_catalog.pg_class c on c.oid = i.indexrelid
    join pg_catalog.pg_class t on t.oid = i.indrelid;

create view information_schema.schemata as
select current_database() as catalog_name, nspname as schema_name, pg_get_userbyid(nspowner) as schema_owner
from pg_catalog.pg_namespace;

create view information_schema.tables as
select current_database() as table_catalog, n.nspname as table_schema, c.relname as table_name,
    (case c.relkind when 'r' then 'BASE TABLE' else 'VIEW' end)::varchar as table_type,
    null::name as self_referencing_column_name, null::varchar as reference_generation,
    null::name as user_defined_type_catalog, null::name as user_defined_type_schema, null::name as user_defined_type_name,
    (case when c.relkind = 'r' and n.nspname = 'public' then 'YES' else 'NO' end)::varchar as is_insertable_into,
    'NO'::varchar as is_typed, null::varchar as commit_action
from pg_catalog.pg_class c join pg_catalog.pg_namespace n on n.oid = c.relnamespace where c.relkind in ('r', 'v');

create view information_schema.views as
select current_database() as table_catalog, schemaname as table_schema, viewname as table_name,
    definition::varchar as view_definition, 'NONE'::varchar as check_option, 'NO'::varchar as is_updatable,
    'NO'::varchar as is_insertable_into
from pg_catalog.pg_views;

create view information_schema.columns as
select current_database() as table_catalog, n.nspname as table_schema, c.relname as table_name, a.attname as column_name,
    a.attnum::int as ordinal_position, d.adbin::varchar as column_default,
    (case when a.attnotnull then 'NO' else 'YES' end)::varchar as is_nullable,
    (case when t.typcategory = 'A' then 'ARRAY' else format_type(t.oid, null) end)::varchar as data_type,
    case when t.typname = 'varchar' and a.atttypmod >= 0 then a.atttypmod - 4 end as character_maximum_length,
    case when t.typname = 'varchar' and a.atttypmod >= 0 then least(4 * (a.atttypmod - 4), 1073741824)
        when t.typname in ('varchar', 'text') then 1073741824 end as character_octet_length,
    case t.typname when 'int2' then 16 when 'int4' then 32 when 'int8' then 64 when 'float4' then 24 when 'float8' then 53
        when 'numeric' then (nullif(a.atttypmod, -1) - 4) >> 16 end as numeric_precision,
    case when t.typname in ('int2', 'int4', 'int8', 'float4', 'float8') then 2
        when t.typname = 'numeric' then 10 end as numeric_precision_radix,
    case when t.typname in ('int2', 'int4', 'int8') then 0
        when t.typname = 'numeric' then (nullif(a.atttypmod, -1) - 4) & 65535 end as numeric_scale,
    case when t.typname = 'date' then 0 when t.typcategory in ('D', 'T') then 6 end as datetime_precision,
    null::varchar as interval_type, null::int as interval_precision, null::name as character_set_catalog,
    null::name as character_set_schema, null::name as character_set_name, null::name as collation_catalog,
    null::name as collation_schema, null::name as collation_name, null::name as domain_catalog,
    null::name as domain_schema, null::name as domain_name, current_database() as udt_catalog,
    'pg_catalog'::name as udt_schema, t.typname as udt_name, null::name as scope_catalog, null::name as scope_schema,
    null::name as scope_name, null::int as maximum_cardinality, a.attnum::name as dtd_identifier,
    'NO'::varchar as is_self_referencing, (case a.attidentity when '' then 'NO' else 'YES' end)::varchar as is_identity,
    (case a.attidentity when 'a' then 'ALWAYS' when 'd' then 'BY DEFAULT' end)::varchar as identity_generation,
    s.seqstart::varchar as identity_start, s.seqincrement::varchar as identity_increment,
    s.seqmax::varchar as identity_maximum, s.seqmin::varchar as identity_minimum, 'NO'::varchar as identity_cycle,
    'NEVER'::varchar as is_generated, null::varchar as generation_expression,
    (case when c.relkind = 'r' and n.nspname = 'public' then 'YES' else 'NO' end)::varchar as is_updatable
from pg_catalog.pg_attribute a
    join pg_catalog.pg_class c on c.oid = a.attrelid and c.relkind in ('r', 'v')
    join pg_catalog.pg_namespace n on n.oid = c.relnamespace
    join pg_catalog.pg_type t on t.oid = a.atttypid
    left join pg_catalog.pg_attrdef d on d.adrelid = a.attrelid and d.adnum = a.attnum
    left join pg_catalog.pg_depend o on o.refobjid = a.attrelid and o.refobjsubid = a.attnum and o.deptype = 'i'
    left join pg_catalog.pg_sequence s on s.seqrelid = o.objid;

create view information_schema.sequences as
select current_database() as sequence_catalog, 'public'::name as sequence_schema, c.relname as sequence_name,
    format_type(s.seqtypid, null)::varchar as data_type, s.seqstart::varchar as start_value,
    s.seqmin::varchar as minimum_value, s.seqmax::varchar as maximum_value, s.seqincrement::varchar as increment,
    'NO'::varchar as cycle_option
from pg_catalog.pg_sequence s
    join pg_catalog.pg_class c on c.oid = s.seqrelid
    join pg_catalog.pg_depend o on o.objid = s.seqrelid and o.deptype = 'a';

create view information_schema.table_constraints as
select current_database() as constraint_catalog, 'public'::name as constraint_schema, k.conname as constraint_name,
    current_database() as table_catalog, 'public'::name as table_schema, c.relname as table_name,
    (case k.contype when 'p' then 'PRIMARY KEY' else 'FOREIGN KEY' end)::varchar as constraint_type,
    'NO'::varchar as is_deferrable, 'NO'::varchar as initially_deferred, 'YES'::varchar as enforced,
    null::varchar as nulls_distinct
from pg_catalog.pg_constraint k join pg_catalog.pg_class c on c.oid = k.conrelid;

create view information_schema.key_column_usage as
select current_database() as constraint_catalog, 'public'::name as constraint_schema, k.conname as constraint_name,
    current_database() as table_catalog, 'public'::name as table_schema, c.relname as table_name,
    a.attname as column_name, u.place::int as ordinal_position,
    array_position(i.indkey, k.confkey[u.place]) + 1 as position_in_unique_constraint
from pg_catalog.pg_constraint k
    cross join unnest(k.conkey) with ordinality as u (attnum, place)
    join pg_catalog.pg_class c on c.oid = k.conrelid
    join pg_catalog.pg_attribute a on a.attrelid = k.conrelid and a.attnum = u.attnum
    left join pg_catalog.pg_index i on i.indexrelid = k.conindid;

create view information_schema.constraint_column_usage as
select current_database() as table_catalog, 'public'::name as table_schema, c.relname as table_name,
    a.attname as column_name, current_database() as constraint_catalog, 'public'::name as constraint_schema,
    k.conname as constraint_name
from pg_catalog.pg_constraint k
    join pg_catalog.pg_class c on c.oid = coalesce(nullif(k.confrelid, 0), k.conrelid)
    join pg_catalog.pg_attribute a on a.attrelid = c.oid and a.attnum = any (coalesce(k.confkey, k.conkey));

create view information_schema.referential_constraints as
select current_database() as constraint_catalog, 'public'::name as constraint_schema, k.conname as constraint_name,
    current_database() as unique_constraint_catalog, 'public'::name as unique_constraint_schema,
    c.relname as unique_constraint_name, 'NONE'::varchar as match_option, 'NO ACTION'::varchar as update_rule,
    'NO ACTION'::varchar as delete_rule
from pg_catalog.pg_constraint k left join pg_catalog.pg_class c on c.oid = k.conindid where k.contype = 'f';
