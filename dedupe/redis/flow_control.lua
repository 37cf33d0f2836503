-- name: read
-- flags: no-writes
local stored, brakes = call('HGETALL', prefix .. 'brakes'), {}
for i = 1, #stored, 2 do brakes[#brakes + 1] = { stored[i], unpack_all(stored[i + 1]) } end
return { brakes, now }

-- name: swap
-- flags: allow-oom
-- An operator must be able to pause the handler that is filling the server.
local stored = call('HGET', prefix .. 'brakes', request.handler)
if request.brake.version ~= (stored and unpack_all(stored).version or 0) + 1 then return false end
call('HSET', prefix .. 'brakes', request.handler, pack(request.brake))
return true
