-- name: shared
local where = request.where

local function contains(text, part)
  if where.any_case then text, part = text:lower(), part:lower() end
  return text:find(part, 1, true)
end

local function is_wanted(record)
  return (not where.topic or not record.topic or record.topic == where.topic)
    and (not where.error or record.error and contains(record.error, where.error))
    and record.changed_at >= (where.since or 0) and record.changed_at <= (where['until'] or now)
end

local function handlers()
  return where and where.handler and { where.handler } or call('SMEMBERS', prefix .. 'indexed')
end

local function owners(handler)
  return call('SMEMBERS', prefix .. 'owners:' .. handler)
end

-- name: running
-- flags: no-writes
local keys = {}
for _, handler in ipairs(handlers()) do
  for _, owner in ipairs(owners(handler)) do
    local claimed = owner ~= 'dismissed' and call('SMEMBERS', index_of('claimed', handler, owner))
    for _, key in ipairs(claimed or {}) do keys[#keys + 1] = key end
    for _, key in ipairs(call('ZRANGE', index_of('handed', handler, owner), 0, -1)) do
      keys[#keys + 1] = key
    end
  end
end
return keys

-- name: if_running
-- flags: no-writes
return each(function(key)
  local record = load(key)
  return record and record.state == 'running' and is_wanted(record) and record
end)

-- name: claims
-- flags: no-writes
local counts = {}
for _, handler in ipairs(handlers()) do
  for _, owner in ipairs(owners(handler)) do
    local claimed = owner ~= 'dismissed' and call('SCARD', index_of('claimed', handler, owner))
    local count = (claimed or 0) + call('ZCARD', index_of('handed', handler, owner))
    if count > 0 then counts[#counts + 1] = { handler, owner, count } end
  end
end
return counts

-- name: handlers
-- flags: no-writes
local names = {}
for _, handler in ipairs(handlers()) do
  if call('EXISTS', prefix .. 'waiting:' .. handler, prefix .. 'behind:' .. handler) > 0 then
    names[#names + 1] = handler
  end
end
return names

-- name: waiting
-- flags: no-writes
-- Where the next stretch of the index starts, if there is one to look at; and this one's matches.
local index, records = prefix .. 'waiting:' .. where.handler, {}
local keys, last = stretch_after(index, request.after, 1000)
for place, key in ipairs(keys) do
  local record = load(key)
  if record and record.state == 'waiting' and is_wanted(record) then
    records[#records + 1] = record
    if #records == request.size and place < #keys then
      return { { record.due_at, key }, records }
    end
  end
end
return { last, records }

-- name: behind
-- flags: no-writes
local index, records = prefix .. 'behind:' .. where.handler, {}
local cursor, keys = unpack(call('SSCAN', index, request.cursor or '0', 'COUNT', 500))
for _, key in ipairs(keys) do
  local record = listed(index, key)
  if record and is_wanted(record) then records[#records + 1] = record end
end
return { cursor, records }

-- name: hurry
-- flags: allow-oom
return each(function(read)
  local record = load(read.key)
  if not record or record.state ~= 'waiting' or record.changed_at ~= read.changed_at then return end
  if (record.due_at or now) <= now then return end
  unlist(record)
  record.due_at = now
  save(record)
  return true
end)

-- name: revoke
-- flags: allow-oom
local record = load(request.key)
if not record or record.life ~= request.life then return end
local waits = record.state == 'waiting' and (record.content or not record.ordering_key)
if not (waits or record.state == 'running' and record.content and record.token >= 0) then return end
-- Workers of 0.1.0 list this owner, so it has all fields of a worker, and `reap` drops it again.
call('HSETNX', prefix .. 'workers', 'aborted', pack({
  id = 'aborted', process = 'aborted', host = '-', pid = 0, handlers = {}, lease = 1e9,
  seen_at = now, score = '',
}))
enter(record, 'running')
record.owner, record.token = 'aborted', -1
save(record)

-- name: aborted
-- flags: no-writes
local records = {}
for _, handler in ipairs(is_live('aborted') and handlers() or {}) do
  local index = index_of('handed', handler, 'aborted')
  for _, key in ipairs(call('ZRANGE', index, 0, -1)) do
    records[#records + 1] = listed(index, key)
  end
end
return records

-- name: lost
-- flags: no-writes
return each(function(claim)
  local record = load(claim.key)
  if not record then return true end
  return record.token ~= claim.token and (record.state ~= 'waiting' or record.due_at ~= nil)
end)
