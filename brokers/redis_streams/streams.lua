-- A group's place in its stream. KEYS[1] is the stream, and ARGV[1] the group. These are scripts so
-- that all figures are of one moment, and since XINFO STREAM would send two whole entries.

-- name: create
-- Make the group, at the "beginning" or for "new" entries, by ARGV[2]. What lies before its start
-- counts as read, so that `skipped` does not take it for lost.
local stream, is_new, info = KEYS[1], ARGV[2] == 'new', {}
if redis.call('EXISTS', stream) == 1 then
  local fields = redis.call('XINFO', 'STREAM', stream)
  for i = 1, #fields, 2 do info[fields[i]] = fields[i + 1] end
end
local command = {'XGROUP', 'CREATE', stream, ARGV[1], is_new and '$' or '0', 'MKSTREAM'}
if info['entries-added'] then
  command[7] = 'ENTRIESREAD'
  command[8] = string.format('%.0f', info['entries-added'] - (is_new and 0 or info.length))
end
return redis.pcall(unpack(command))

-- name: clock
local time = redis.call('TIME')
return time[1] * 1000 + math.floor(time[2] / 1000)

-- name: skipped
-- How many entries were trimmed before the group read them. Redis shows that until its next read.
local function map(fields)
  local named = {}
  for i = 1, #fields, 2 do named[fields[i]] = fields[i + 1] end
  return named
end

local stream = KEYS[1]
if redis.call('EXISTS', stream) == 0 then return 0 end
local info = map(redis.call('XINFO', 'STREAM', stream))
for _, fields in ipairs(redis.call('XINFO', 'GROUPS', stream)) do
  local group = map(fields)
  local cursor = group['last-delivered-id']
  local read = group['entries-read'] or (cursor == '0-0' and 0)
  if group.name == ARGV[1] and read and info['entries-added']
      and cursor ~= info['last-generated-id']
      and not redis.call('XRANGE', stream, '-', cursor, 'COUNT', 1)[1] then
    return math.max(0, info['entries-added'] - info.length - read)
  end
end
return 0
