-- Work on one group's pending list. Each script checks who owns an entry and acts in one step, and
-- is safe to repeat. KEYS[1] is the stream, ARGV[1] the group and ARGV[2] the consumer.
-- XCLAIM silently drops an entry that has left the stream, so its reply is checked for each.

-- name: read
#!lua flags=allow-oom
-- Take up to ARGV[3] new entries. Returns {entries, the id to wait beyond if there were none}.
local stream = KEYS[1]
local new = redis.call(
  'XREADGROUP', 'GROUP', ARGV[1], ARGV[2], 'COUNT', ARGV[3], 'STREAMS', stream, '>')
if new then return {new[1][2], '0'} end
local newest = redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
return {{}, newest and newest[1] or '0'}

-- name: reclaim
-- Take this consumer's entries that it does not hold, then those idle for a lease.
-- ARGV[3]: the lease in ms, ARGV[4]: how many at most, then the held ids. Returns {entries, lost ids}.
local stream, group, consumer, room = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[4])
local held, entries, lost = {}, {}, {}
for i = 5, #ARGV do held[ARGV[i]] = true end

local function claim(candidates)
  for _, pending in ipairs(candidates) do
    local id = pending[1]
    if #entries < room and not held[id] then
      held[id] = true
      local entry = redis.call('XCLAIM', stream, group, consumer, 0, id)[1]
      if entry then entries[#entries + 1] = entry else lost[#lost + 1] = id end
    end
  end
end

local enough = room + #ARGV
claim(redis.call('XPENDING', stream, group, '-', '+', enough, consumer))
claim(redis.call('XPENDING', stream, group, 'IDLE', ARGV[3], '-', '+', enough))
return {entries, lost}

-- name: renew
-- Reset the idle time of the held ids, ARGV[3] on, unless another has taken them. Returns lost ids.
local stream, group, consumer = KEYS[1], ARGV[1], ARGV[2]
local lost = {}
for i = 3, #ARGV do
  local id = ARGV[i]
  if redis.call('XPENDING', stream, group, id, id, 1, consumer)[1]
      and not redis.call('XCLAIM', stream, group, consumer, 0, id, 'JUSTID')[1] then
    lost[#lost + 1] = id
  end
end
return lost

-- name: release
-- Date this consumer's entries back to 1970, so that any lease has run out. Returns lost ids.
local stream, group, consumer = KEYS[1], ARGV[1], ARGV[2]
local lost = {}
local own = redis.call('XPENDING', stream, group, '-', '+', 2147483647, consumer)
for _, pending in ipairs(own) do
  if not redis.call('XCLAIM', stream, group, consumer, 0, pending[1], 'TIME', 1, 'JUSTID')[1] then
    lost[#lost + 1] = pending[1]
  end
end
if #own == #lost then redis.call('XGROUP', 'DELCONSUMER', stream, group, consumer) end
return lost

-- name: tidy
-- Forget other consumers that have nothing pending and were idle for ARGV[3] ms. Deleting one with
-- pending entries would discard them. One that is alive after all returns with its next entry.
local stream, group, consumer = KEYS[1], ARGV[1], ARGV[2]
for _, fields in ipairs(redis.call('XINFO', 'CONSUMERS', stream, group)) do
  local other = {}
  for i = 1, #fields, 2 do other[fields[i]] = fields[i + 1] end
  if other.name ~= consumer and other.pending == 0 and other.idle >= tonumber(ARGV[3]) then
    redis.call('XGROUP', 'DELCONSUMER', stream, group, other.name)
  end
end
