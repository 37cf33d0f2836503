-- name: commit
-- uses: outbox
-- Redis cannot undo a write. So all that can be known is checked before a message's first one, and
-- nothing after it may stop the script before the record says what happened.

local function describe(command)
  return command.words[1] .. ' ' .. command.keys[1]:sub(1, 100):gsub('[^ -~]', '?')
end

-- Follows each key's type through the commands, and says why one of them would fail.
local function objection(commands)
  local types = {}
  for _, command in ipairs(commands) do
    if not redis.acl_check_cmd(unpack(command.words)) then
      return describe(command) .. " is denied to this Redis user. Allow it in the user's ACL."
    end
    local needs, if_absent, if_present = unpack(command.typing, 1, 3)
    for _, key in ipairs(command.keys) do
      local found = types[key] or call('TYPE', key).ok
      if found == 'none' then
        types[key] = if_absent or found
      elseif found == (needs or found) then
        types[key] = if_present or found
      else
        return 'WRONGTYPE ' .. describe(command) .. ' needs a ' .. needs
          .. ', and the key holds a ' .. found .. '. Use another key, or DEL it first.'
      end
    end
  end
end

-- Runs commands until one fails. Returns its place and its error.
local function apply(commands)
  for place, command in ipairs(commands) do
    local reply = redis.pcall(unpack(command.words))
    if type(reply) == 'table' and reply.err then
      return place, describe(command) .. ' failed (' .. reply.err:gsub('[^ -~]', '?') .. ').'
    end
  end
end

local function partial_error(commands, failed, failure)
  local applied = {}
  for place = 1, math.min(failed - 1, 20) do applied[place] = describe(commands[place]) end
  if failed - 1 > #applied then applied[#applied + 1] = 'and so on' end
  return string.format(
    '%s The first %d of %d writes were applied: %s. Undo or complete them by hand, then discard '
      .. 'this dead letter or replay it with --force.',
    failure, failed - 1, #commands, table.concat(applied, ', ')
  )
end

-- Whether a record that `behind` has read is still where the claim to its key's first covers it.
local function stands_behind(claim)
  local record = load(claim.key)
  return record and record.life == claim.life and record.state == 'waiting' and not record.due_at
end

local function finish(record, member, partial)
  record.attempts = record.attempts + 1
  if partial then
    enter(record, 'dead')
    if member.leaves_ordering_key then leave_ordering_key(record) end
    record.topic, record.reason = member.topic, 'partial'
    if not record.size then put_envelope(record, member.envelope) end
  else
    make_done(record, member.ttl)
  end
  record.error, record.due_at, record.deferred_at = partial, nil, nil
  save(record)
end

local function promote(successor, owner)
  if not stands_behind(successor) then return end
  local record = load(successor.key)
  enter(record, 'running')
  record.owner, record.token, record.crash_counts = owner, successor.token, true
  save(record)
end

local answers = each(function(commit)
  local record, others = fenced(commit), commit.others or {}
  if not record then return { 'fenced', '' } end
  for _, other in ipairs(others) do
    if not (fenced(other) or stands_behind(other)) then return { 'fenced', '' } end
  end
  local fault = objection(commit.commands)
  if fault then return { 'refused', fault } end
  local failed, failure = apply(commit.commands)
  if failed == 1 then return { 'refused', failure } end

  local partial = failed and partial_error(commit.commands, failed, failure)
  if not partial then
    for _, one in ipairs(commit.outgoing) do
      if one.envelope then publish(one) else cancel(one.message_id) end
    end
    for _, successor in ipairs(commit.successors or {}) do promote(successor, record.owner) end
  end
  finish(record, commit, partial)
  -- Each is loaded only now, since the one ahead of it has just made it due.
  for _, other in ipairs(others) do finish(load(other.key), other, partial) end
  return partial and { 'partial', partial }
end)
save_mark()
return answers
