-- A group that has one reader at a time. KEYS[1] is the stream, and KEYS[2] the lease, which holds
-- the reader's name. ARGV[1] is the group, ARGV[2] the reader and ARGV[3] the lease in ms.
-- Each script is safe to repeat.

-- name: read
#!lua flags=allow-oom
-- Take or extend the lease, then read: the pending entries that the reader does not hold, whoever
-- had them, and only then new ones. ARGV[4]: how many at most, then the held ids.
-- Returns {entries, lost ids, the id to wait beyond, how many entries were pending}, or nil if
-- another has the lease.
local stream, group, reader, room = KEYS[1], ARGV[1], ARGV[2], tonumber(ARGV[4])
if (redis.call('GET', KEYS[2]) or reader) ~= reader then return nil end
redis.call('SET', KEYS[2], reader, 'PX', ARGV[3])

local held, entries, lost = {}, {}, {}
for i = 5, #ARGV do held[ARGV[i]] = true end
for _, pending in ipairs(redis.call('XPENDING', stream, group, '-', '+', room + #ARGV)) do
  local id = pending[1]
  if not held[id] then
    local entry = redis.call('XCLAIM', stream, group, reader, 0, id)[1]
    if entry then entries[#entries + 1] = entry else lost[#lost + 1] = id end
    -- More may be pending, so there is nothing to wait for.
    if #entries + #lost == room then return {entries, lost, '0', #entries} end
  end
end

local reclaimed = #entries
local new = redis.call(
  'XREADGROUP', 'GROUP', group, reader, 'COUNT', room - #entries, 'STREAMS', stream, '>')
for _, entry in ipairs(new and new[1][2] or {}) do entries[#entries + 1] = entry end
local newest = #entries == 0 and redis.call('XREVRANGE', stream, '+', '-', 'COUNT', 1)[1]
return {entries, lost, newest and newest[1] or '0', reclaimed}

-- name: renew
if redis.call('GET', KEYS[2]) == ARGV[2] then redis.call('PEXPIRE', KEYS[2], ARGV[3]) end

-- name: release
if redis.call('GET', KEYS[2]) == ARGV[2] then redis.call('DEL', KEYS[2]) end
