-- name: denied
-- flags: no-writes
-- A command denied halfway through a commit would leave effects without their record.
local BY_ARGUMENTS = {
  'GET MGET INCR DEL UNLINK EXISTS TYPE HKEYS HVALS HGETALL LLEN LPOP SCARD SMEMBERS ZCARD',
  'SET PEXPIREAT HGET HMGET HEXISTS HDEL LINDEX RPUSH SADD SREM ZREM ZSCORE',
  'HSET HSETNX HINCRBY ZADD ZRANGE',
}
local denied = {}
for count, names in ipairs(BY_ARGUMENTS) do
  for name in names:gmatch('%u+') do
    if not redis.acl_check_cmd(name, unpack({ prefix .. 'any', '0', '0' }, 1, count)) then
      denied[#denied + 1] = name
    end
  end
end
return denied

-- name: now
-- flags: no-writes
return now

-- name: advance
local function shift(value, ...)
  for _, field in ipairs({ ... }) do value[field] = value[field] and value[field] - request.span end
end

local function advance_record(key)
  local record = load(key)
  if not record then return end
  for _, step in ipairs(steps_of(record)) do
    shift(step, 'began_at', 'ended_at')
    put_step(record, step)
  end
  unlist(record)
  shift(record, 'changed_at', 'expires_at', 'due_at', 'deferred_at')
  save(record)
end

local function advance_message(member)
  if call('EXISTS', prefix .. 'message:' .. member) == 0 then return end
  call('HINCRBY', prefix .. 'message:' .. member, 'created_at', digits(-request.span))
  for _, index in ipairs({ 'outbox:due', 'outbox:ordered:due', 'outbox:timers:at' }) do
    call('ZADD', prefix .. index, 'XX', 'INCR', digits(-request.span), member)
  end
end

local function advance_packed(hash, ...)
  for _, name in ipairs(call('HKEYS', hash)) do
    local value = unpack_all(call('HGET', hash, name))
    shift(value, ...)
    call('HSET', hash, name, pack(value))
  end
end

return each(function(name)
  if name == prefix .. 'brakes' then advance_packed(name, 'open_until', 'next_run') end
  if name == prefix .. 'gone' then advance_packed(name, 'gone_at') end
  local kind, id = name:sub(#prefix + 1):match('^(%l+):(%x+)$')
  if kind == 'record' then advance_record(id) end
  if kind == 'message' then advance_message(id) end
end)
