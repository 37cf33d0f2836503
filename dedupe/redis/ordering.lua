-- name: enqueue
local function append(arrival)
  local lane = arrival.ordering_key and index_of('lane', arrival.handler, arrival.ordering_key)
  local length = lane and call('RPUSH', lane, arrival.key) or 1
  local record = {
    key = arrival.key, handler = arrival.handler, message_id = arrival.message_id,
    content = arrival.content, life = now, changed_at = now, attempts = 0, crashes = 0,
    state = 'waiting', ordering_key = arrival.ordering_key, due_at = length == 1 and now or nil,
  }
  put_envelope(record, arrival.envelope)
  save(record)
end

return each(function(arrival)
  local record, lingers = load(arrival.key)
  if lingers then call('DEL', body(arrival)) end
  if not record then return append(arrival) end
  local seen = refusal(arrival, record, false)
  if seen == 'running' then hand_over(record, arrival.envelope) end
  return seen
end)

-- name: blocked
-- flags: no-writes
-- One stretch of the index, and where the next starts, if there is one to look at.
local STRETCH = 500
local keys = call('ZRANGE', prefix .. 'holds', request.start, '+', 'BYLEX', 'LIMIT', 0, STRETCH)
local holds = {}
for _, key in ipairs(keys) do
  local head = listed(prefix .. 'holds', key)
  if head then
    holds[#holds + 1] = { call('LLEN', index_of('lane', head.handler, head.ordering_key)) - 1, head }
  end
end
return { #keys == STRETCH and '(' .. keys[STRETCH], holds }

-- name: head
-- flags: no-writes
local key = call('LINDEX', index_of('lane', request.handler, request.ordering_key), '0')
return key and load(key)
