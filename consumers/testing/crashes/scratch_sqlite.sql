-- name: tables
select name from sqlite_master where type = 'table' and name not like 'sqlite\_%' escape '\'

-- name: columns
-- A lone INTEGER key is the rowid, unless the key has an index of its own.
select name, dflt_value, is_key,
    hidden or is_key and not exists (select 1 from pragma_index_list(:table) where origin = 'pk')
from (select *, pk and max(pk) over () = 1 as is_key from pragma_table_xinfo(:table))

-- name: references
select link."from", target.name, link."to"
from pragma_foreign_key_list(:table) as link
join sqlite_master as target on target.name = link."table" collate nocase
where link."to" is not null or link.seq = 0
