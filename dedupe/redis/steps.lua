-- name: shared
local claim = request.claim

local function logged(record, name)
  local packed = read_field(body(record), 'step:' .. name)
  return packed and unpack_all(packed)
end

local function delete_step(record, name)
  call('HDEL', body(record), 'step:' .. name)
end

-- The claim's record in whatever state, unless it has expired since.
local function same_life()
  local record = load(claim.key)
  if record and record.life == request.life then return record end
end

-- name: open
local record = fenced(claim)
if not record then return false end
local step = logged(record, request.name) or {
  name = request.name, input = request.input, key = request.key,
  token = claim.token, began_at = now,
}
if step.token ~= claim.token then step.ended_at = step.ended_at or now end
put_step(record, step)
return { step, now }

-- name: renew
local record = fenced(claim)
if not record then return false end
local step = logged(record, request.name)
if step and not step.result then
  step.token, step.ended_at = claim.token, nil
  put_step(record, step)
end
return true

-- name: finish
-- flags: allow-oom
-- The call has been made, so its result is worth going over the memory limit.
local record = same_life()
if not record then return request.result end
local step = logged(record, request.intent.name) or request.intent
if not step.result then
  step.result, step.ended_at = request.result, now
  put_step(record, step)
  save(record) -- the body may be new, and must expire with a record that is done
end
return step.result

-- name: abandon
-- flags: allow-oom
local record = same_life()
local step = record and logged(record, request.name)
if not step or step.result or step.token ~= claim.token then return end
if request.clear then
  delete_step(record, step.name)
else
  step.ended_at = step.ended_at or now
  put_step(record, step)
end

-- name: resolve
local record = still_dead(request.letter)
if not record or read_field(body(record), 'envelope') ~= request.envelope then return false end
local step, read = logged(record, request.name) or {}, request.read or {}
for _, field in ipairs({ 'input', 'key', 'token', 'began_at', 'ended_at', 'result' }) do
  if step[field] ~= read[field] then return false end
end
if request.step then
  put_step(record, request.step)
else
  delete_step(record, request.name)
end
return true
