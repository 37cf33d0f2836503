-- Looking back at a stream, and moving a group back in it. KEYS[1] is the stream, and ARGV[1] the
-- group. Each script is safe to repeat.

-- name: extent
-- Returns {how many entries the stream has lost, its first id, its last id}.
local stream, info = KEYS[1], {}
local first = redis.call('XRANGE', stream, '-', '+', 'COUNT', 1)[1]
if redis.call('EXISTS', stream) == 0 then return {0, '0-0', '0-0'} end
local fields = redis.call('XINFO', 'STREAM', stream)
for i = 1, #fields, 2 do info[fields[i]] = fields[i + 1] end
local last = info['last-generated-id']
return {(info['entries-added'] or info.length) - info.length, first and first[1] or last, last}

-- name: seek
#!lua flags=allow-oom
-- Have the group read again after the id ARGV[2]. The pending entries from there on go first, or
-- they would be delivered ahead of earlier ones.
local stream, group, cursor, info = KEYS[1], ARGV[1], ARGV[2], {}
repeat
  local pending = redis.call('XPENDING', stream, group, '(' .. cursor, '+', 500)
  for _, entry in ipairs(pending) do redis.call('XACK', stream, group, entry[1]) end
until #pending == 0

local fields = redis.call('XINFO', 'STREAM', stream)
for i = 1, #fields, 2 do info[fields[i]] = fields[i + 1] end
local command = {'XGROUP', 'SETID', stream, group, cursor}
-- As for a new group, what the stream has lost counts as read. Redis finds any other count itself.
if info['entries-added'] and not redis.call('XRANGE', stream, '-', cursor, 'COUNT', 1)[1] then
  command[6] = 'ENTRIESREAD'
  command[7] = string.format('%.0f', info['entries-added'] - info.length)
end
return redis.call(unpack(command))
