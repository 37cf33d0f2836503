-- Heartbeats go on when the server is full: a worker that waits for room is not dead.

-- name: shared
local workers = prefix .. 'workers'

local function members()
  local all = {}
  for i, packed in ipairs(call('HVALS', workers)) do all[i] = unpack_all(packed) end
  return all
end

-- name: join
-- flags: allow-oom
request.member.seen_at = now
call('HSETNX', workers, request.member.id, pack(request.member))

-- name: beat
-- flags: allow-oom
local packed = call('HGET', workers, request.worker)
if not packed then return false end
local member = unpack_all(packed)
member.seen_at, member.score = now, request.score
call('HSET', workers, member.id, pack(member))
return true

-- name: reap
-- flags: allow-oom
local dead = {}
for _, member in ipairs(members()) do
  if member.lease <= request.contact and member.seen_at < now - member.lease * 1000000 then
    call('HDEL', workers, member.id)
    dead[#dead + 1] = member
  end
end
return dead

-- name: deregister
-- flags: allow-oom
for _, member in ipairs(members()) do
  if member.process == request.process then call('HDEL', workers, member.id) end
end

-- name: members
-- flags: no-writes
return members()
