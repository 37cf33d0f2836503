-- name: shared
-- The record, if it has stayed in its state since it was read.
local function unchanged(read)
  local record = load(read.key)
  if record and record.changed_at == read.changed_at then return record end
end

local function still_done(read)
  local record = unchanged(read)
  if record and record.state == 'done' then return record end
end

local function delete(record)
  unlist(record)
  call('DEL', prefix .. 'record:' .. record.key, body(record))
end

-- name: sizes
-- flags: allow-oom
-- SCAN also deletes the expired keys that it meets, which the server might have kept for a while.
local cursor, names = unpack(call('SCAN', request.cursor, 'MATCH', prefix .. '*', 'COUNT', 1000))
local sizes = {}
for _, name in ipairs(names) do
  local key = name:sub(#prefix + 1):match('^record:(%x+)$')
  local record = key and load(key)
  if record then sizes[#sizes + 1] = { key, record.size or 0 } end
end
return { cursor, sizes }

-- name: unsent
-- flags: no-writes
return each(function(id)
  return read_field(prefix .. 'message:' .. padded(id), 'envelope')
end)

-- name: redact
-- flags: allow-oom
return each(function(new)
  local record = still_done(new)
  if not record then return false end
  call('DEL', body(record))
  if new.history then call('HSET', body(record), 'history', new.history) end
  record.message_id, record.topic, record.error = new.message_id, new.topic, nil
  save(record)
  return true
end)

-- name: discard
-- flags: allow-oom
return each(function(read)
  local record = load(read.key)
  if not record or record.life ~= read.life or record.state == 'done' then return false end
  local queue = record.ordering_key and index_of('lane', record.handler, record.ordering_key)
  if queue and call('LINDEX', queue, '0') ~= record.key then
    call('LREM', queue, 1, record.key)
    unlist(record)
    record.ordering_key = nil
  end
  make_done(record, request.ttl)
  record.reason, record.due_at, record.deferred_at = 'erased', nil, nil
  save(record)
  return true
end)

-- name: forget
-- flags: allow-oom
return each(function(read)
  local record = still_done(read)
  if record then delete(record) end
  return record ~= nil
end)

-- name: keep
return each(function(incoming)
  local record, expires_at = load(incoming.key), request.ttl and now + request.ttl
  if record and (record.expires_at or math.huge) >= (expires_at or math.huge) then return end
  call(record and 'PERSIST' or 'DEL', body(incoming))
  record = record or {
    key = incoming.key, handler = incoming.handler, message_id = incoming.message_id,
    content = incoming.content, life = 0, changed_at = now, attempts = 0, crashes = 0,
    state = 'done',
  }
  record.expires_at = expires_at
  save(record)
end)

-- name: withdraw
-- flags: allow-oom
local queue, records = index_of('lane', request.handler, request.ordering_key), {}
if call('LLEN', queue) ~= #request.records then return false end
for place, read in ipairs(request.records) do
  records[place] = unchanged(read)
  if not records[place] then return false end
end
for _, record in ipairs(records) do delete(record) end
call('DEL', queue)
return true
