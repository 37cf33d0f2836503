-- Heartbeats go on when the server is full: a worker that waits for room is not dead.

-- name: shared
local workers, gone = prefix .. 'workers', prefix .. 'gone'

local function members(hash)
  local all = {}
  for _, packed in ipairs(call('HVALS', hash)) do
    local member = unpack_all(packed)
    if member.id ~= 'aborted' then all[#all + 1] = member end
  end
  return all
end

local function held_by(owner)
  local held = {}
  for _, handler in ipairs(call('SMEMBERS', prefix .. 'indexed')) do
    local count = call('SCARD', index_of('claimed', handler, owner))
      + call('ZCARD', index_of('handed', handler, owner))
    if count > 0 then held[#held + 1] = { handler, count } end
  end
  return held
end

local function is_recent(dead)
  return dead.gone_at > now - request.gone_for
end

local function mark_gone(member)
  for _, dead in ipairs(members(gone)) do
    if not is_recent(dead) then call('HDEL', gone, dead.id) end
  end
  call('HSET', gone, member.id, pack({
    id = member.id, host = member.host, pid = member.pid, handlers = member.handlers,
    seen_at = member.seen_at, gone_at = now, held = held_by(member.id),
  }))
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
for _, member in ipairs(members(workers)) do
  if member.lease <= request.contact and member.seen_at < now - member.lease * 1000000 then
    call('HDEL', workers, member.id)
    mark_gone(member)
    dead[#dead + 1] = member
  end
end
if is_live('aborted') and #held_by('aborted') == 0 then call('HDEL', workers, 'aborted') end
return dead

-- name: deregister
-- flags: allow-oom
for _, member in ipairs(members(workers)) do
  if member.process == request.process then
    call('HDEL', workers, member.id)
    if request.died then mark_gone(member) end
  end
end

-- name: members
-- flags: no-writes
return members(workers)

-- name: gone
-- flags: no-writes
local recent = {}
for _, dead in ipairs(members(gone)) do
  if is_recent(dead) then recent[#recent + 1] = dead end
end
return recent

-- name: remember
-- flags: allow-oom
-- A worker must be able to start on a full server, to relay the outbox.
return each(function(handler)
  call('HSET', prefix .. 'handlers', handler.name, handler.packed)
end)

-- name: known
-- flags: no-writes
return call('HVALS', prefix .. 'handlers')

-- name: forget
-- flags: allow-oom
call('HDEL', prefix .. 'handlers', request.name)
call('HDEL', prefix .. 'brakes', request.name)
call('HDEL', prefix .. 'schedules', request.name)

-- name: has_due
-- flags: no-writes
local waiting = prefix .. 'waiting:' .. request.name
return #call('ZRANGE', waiting, '-inf', digits(now), 'BYSCORE', 'LIMIT', 0, 1) > 0

-- name: counts
-- flags: no-writes
local function claims(handler)
  local running, orphaned, aborting = 0, 0, 0
  for _, owner in ipairs(call('SMEMBERS', prefix .. 'owners:' .. handler)) do
    local claimed = call('SCARD', index_of('claimed', handler, owner))
    local handed = call('ZCARD', index_of('handed', handler, owner))
    if owner == 'aborted' then
      aborting = claimed + handed
    elseif is_live(owner) then
      running = running + claimed + handed
    else
      running, orphaned = running + handed, orphaned + (owner == 'dismissed' and 0 or claimed)
    end
  end
  return running, orphaned, aborting
end

local counts = {}
for i, handler in ipairs(call('SMEMBERS', prefix .. 'indexed')) do
  local behind = call('SCARD', prefix .. 'behind:' .. handler)
  local waiting = call('ZCARD', prefix .. 'waiting:' .. handler) + behind
  local dead = call('ZCARD', prefix .. 'dead:' .. handler)
  local running, orphaned, aborting = claims(handler)
  counts[i] = { handler, running, waiting, dead, behind, orphaned, aborting }
end
return counts

-- name: read
-- flags: no-writes
local stored, controls = call('HGETALL', prefix .. 'brakes'), {}
for i = 1, #stored, 2 do controls[#controls + 1] = { stored[i], unpack_all(stored[i + 1]) } end
return { controls, now }

-- name: swap
-- flags: allow-oom
-- An operator must be able to pause the handler that is filling the server.
local stored = call('HGET', prefix .. 'brakes', request.handler)
if request.control.version ~= (stored and unpack_all(stored).version or 0) + 1 then return false end
call('HSET', prefix .. 'brakes', request.handler, pack(request.control))
return true
