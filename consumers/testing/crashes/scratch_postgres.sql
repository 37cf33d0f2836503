-- name: tables
select c.oid, c.oid::regclass::text as sql_name,
    concat_ws('.', case when not pg_table_is_visible(c.oid) then n.nspname end, c.relname) as name
from pg_class c join pg_namespace n on n.oid = c.relnamespace
where c.relkind in ('r', 'p') and not c.relispartition
    and n.nspname !~ '^pg_' and n.nspname <> 'information_schema'
    and not (n.nspname = $1 and c.relname = any($2))
    and not exists (
        select from pg_depend
        where classid = 'pg_class'::regclass and objid = c.oid and deptype = 'e'
    )
order by name

-- name: columns
select a.attname, pg_get_expr(d.adbin, d.adrelid),
    exists (
        select from pg_constraint
        where conrelid = a.attrelid and contype = 'p' and conkey = array[a.attnum]
    ),
    a.attidentity <> '' or a.attgenerated <> ''
from pg_attribute a left join pg_attrdef d on (d.adrelid, d.adnum) = (a.attrelid, a.attnum)
where a.attrelid = $1 and a.attnum > 0 and not a.attisdropped

-- name: references
select own.attname, k.confrelid, target.attname
from pg_constraint k
cross join unnest(k.conkey, k.confkey) as pair (own, target)
join pg_attribute own on (own.attrelid, own.attnum) = (k.conrelid, pair.own)
join pg_attribute target on (target.attrelid, target.attnum) = (k.confrelid, pair.target)
where k.conrelid = $1 and k.contype = 'f'

-- name: rows
select coalesce(json_agg(whole_row.*), '[]') from {table} as whole_row

-- name: own_name
select quote_ident(current_database())
