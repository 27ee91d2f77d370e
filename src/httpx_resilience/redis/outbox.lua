-- Every operation on an outbox, each of them atomic and on the server's clock (ms).
-- KEYS[1] starts the names of its keys. ARGV is the operation, the session's name and
-- the operation's arguments. The reply is its result, and the keys that held garbage.
--
-- A letter is a hash. While it waits, its id is in its upstream's sorted set, by the
-- time when it is due. While it is claimed, its id is in its upstream's stream, and
-- the consumer group knows whose it is and for how long that worker has been silent.

local base, me = KEYS[1], ARGV[2]
local GROUP, FORMAT, PAGE = 'workers', '1', 1000
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local garbage = {}

-- A script that fails midway is not undone, so a key of the wrong type is moved aside.
local function key(name, kind)
    local full = base .. ':' .. name
    local found = redis.call('TYPE', full).ok
    if found ~= kind and found ~= 'none' then
        redis.call('RENAME', full, base .. ':garbage:' .. name)
        garbage[#garbage + 1] = full
    end
    return full
end

local format_key = key('format', 'string')
if (redis.call('GET', format_key) or FORMAT) ~= FORMAT then
    return redis.error_reply('FORMAT ' .. base .. ' is not an outbox of format '
        .. FORMAT .. ', which this release reads. It was left as it is.')
end
local ids, upstreams = key('ids', 'zset'), key('upstreams', 'set')
local bytes = key('bytes', 'string')
local used = tonumber(redis.call('GET', bytes)) or 0

local function letter_key(id) return key('letter:' .. id, 'hash') end
local function waiting_key(upstream) return key('waiting:' .. upstream, 'zset') end
local function stream_key(upstream) return key('stream:' .. upstream, 'stream') end

local function find(id)
    local hash = letter_key(id)
    local found = redis.call('HMGET', hash, 'upstream', 'entry')
    return found[1] and {id = id, hash = hash, upstream = found[1], entry = found[2]}
end

local function describe(id, with_body)
    local found = redis.call('HMGET', letter_key(id), 'upstream', 'head',
        with_body and 'body' or '', 'accepted_at', 'attempts', 'error', 'dead', 'entry')
    local state = found[7] and 'dead' or found[8] and 'claimed' or 'waiting'
    return found[1] and {id, found[1], found[2] or '', found[3] or '',
        math.max(0, now - (tonumber(found[4]) or now)), tonumber(found[5]) or 0,
        found[6] or '', state}
end

local function is_mine(letter)
    if not (letter and letter.entry) then return false end
    local stream, entry = stream_key(letter.upstream), letter.entry
    return redis.pcall('XPENDING', stream, GROUP, entry, entry, 1, me)[1] ~= nil
end

local function delete_entry(stream, entry)
    redis.pcall('XACK', stream, GROUP, entry)
    redis.pcall('XDEL', stream, entry)
end

local function unschedule(letter)
    redis.call('ZREM', waiting_key(letter.upstream), letter.id)
    if letter.entry then
        delete_entry(stream_key(letter.upstream), letter.entry)
        redis.call('HDEL', letter.hash, 'entry')
    end
end

local function schedule(id, upstream, delay)
    redis.call('ZADD', waiting_key(upstream), now + delay, id)
    redis.call('SADD', upstreams, upstream)
end

local function delete(id)
    local letter = find(id)
    redis.call('ZREM', ids, id)
    if not letter then return 0 end
    unschedule(letter)
    used = used - redis.call('HSTRLEN', letter.hash, 'head')
        - redis.call('HSTRLEN', letter.hash, 'body')
    redis.call('DEL', letter.hash)
    redis.call('SET', bytes, math.max(0, used))
    return 1
end

local operations = {}

function operations.add()
    -- A server that is out of memory refuses only a script's first write.
    redis.call('SET', format_key, FORMAT)
    local fitted = {}
    for i = 3, #ARGV, 6 do
        local id, upstream, head, body, delay, max_bytes = unpack(ARGV, i, i + 5)
        local fits = used + #head + #body <= tonumber(max_bytes)
        if fits then
            used = used + #head + #body
            redis.call('HSET', letter_key(id), 'upstream', upstream, 'head', head,
                'body', body, 'accepted_at', now, 'attempts', 0)
            redis.call('ZADD', ids, 0, id)
            schedule(id, upstream, delay)
        end
        fitted[#fitted + 1] = fits and 1 or 0
    end
    redis.call('SET', bytes, used)
    return fitted
end

-- One page at a time, so as not to hold the server up. Returns whether more are left.
function operations.hasten()
    local left = PAGE
    for _, upstream in ipairs(redis.call('SMEMBERS', upstreams)) do
        local waiting = waiting_key(upstream)
        local later = redis.call('ZRANGEBYSCORE', waiting, now + 1, '+inf',
            'LIMIT', 0, left)
        for _, id in ipairs(later) do
            -- Removing it first lets a server that is out of memory go on.
            redis.call('ZREM', waiting, id)
            redis.call('ZADD', waiting, now, id)
        end
        left = left - #later
        if left == 0 then return 1 end
    end
    return 0
end

function operations.upstreams()
    local due = {}
    for _, upstream in ipairs(redis.call('SMEMBERS', upstreams)) do
        local waiting, stream = waiting_key(upstream), stream_key(upstream)
        local first = redis.call('ZRANGE', waiting, 0, 0, 'WITHSCORES')[2]
        if redis.call('XLEN', stream) > 0 or (first and tonumber(first) <= now) then
            due[#due + 1] = upstream
        else
            redis.call('DEL', stream)  -- And with it the names of past workers.
            if not first then redis.call('SREM', upstreams, upstream) end
        end
    end
    return due
end

local function claim_from(upstream, count, lease, letters)
    local waiting, stream = waiting_key(upstream), stream_key(upstream)
    local entries = redis.pcall('XAUTOCLAIM', stream, GROUP, me, lease, 0,
        'COUNT', count)[2] or {}  -- The stream may not exist.
    count = count - #entries
    if count > 0 then
        for _, id in ipairs(redis.call('ZRANGEBYSCORE', waiting, '-inf', now,
                'LIMIT', 0, count)) do
            redis.call('ZREM', waiting, id)
            redis.call('XADD', stream, '*', 'id', id)
        end
        redis.pcall('XGROUP', 'CREATE', stream, GROUP, 0)
        local read = redis.pcall('XREADGROUP', 'GROUP', GROUP, me, 'COUNT', count,
            'STREAMS', stream, '>')
        for _, entry in ipairs(read and read[1] and read[1][2] or {}) do
            entries[#entries + 1] = entry
        end
    end
    for _, entry in ipairs(entries) do
        local letter = entry and describe(entry[2][2], true)
        if letter and letter[2] == upstream then
            redis.call('HSET', letter_key(letter[1]), 'entry', entry[1])
            letters[#letters + 1] = letter
        elseif entry then
            delete_entry(stream, entry[1])
            garbage[#garbage + 1] = stream
        end
    end
end

function operations.claim()
    local letters = {}
    for i = 4, #ARGV, 2 do
        claim_from(ARGV[i], tonumber(ARGV[i + 1]), ARGV[3], letters)
    end
    return letters
end

function operations.renew()
    for i = 3, #ARGV do
        local letter = find(ARGV[i])
        if is_mine(letter) then
            redis.call('XCLAIM', stream_key(letter.upstream), GROUP, me, 0,
                letter.entry, 'JUSTID')
        end
    end
end

function operations.settle()
    for i = 3, #ARGV, 5 do
        local id, outcome, delay, attempts, why = unpack(ARGV, i, i + 4)
        local letter = find(id)
        if outcome == 'delivered' then
            delete(id)
        elseif is_mine(letter) then
            unschedule(letter)
            redis.call('HSET', letter.hash, 'attempts', attempts, 'error', why)
            if outcome == 'dead' then
                redis.call('HSET', letter.hash, 'dead', 1)
            else
                schedule(id, letter.upstream, delay)
            end
        end
    end
end

function operations.release()
    for _, upstream in ipairs(redis.call('SMEMBERS', upstreams)) do
        for _, entry in ipairs(redis.call('XRANGE', stream_key(upstream), '-', '+')) do
            local letter = find(entry[2][2])
            if is_mine(letter) then
                unschedule(letter)
                schedule(letter.id, upstream, 0)
            end
        end
    end
end

function operations.page()
    local letters, after = {}, ARGV[3]
    while #letters == 0 do
        local some = redis.call('ZRANGEBYLEX', ids, '(' .. after, '+', 'LIMIT', 0, PAGE)
        if #some == 0 then break end
        for _, id in ipairs(some) do
            letters[#letters + 1] = describe(id, false) or nil
        end
        after = some[#some]
    end
    return letters
end

function operations.get()
    return describe(ARGV[3], true)
end

function operations.requeue()
    local count = 0
    for i = 3, #ARGV do
        local letter = find(ARGV[i])
        if letter and not letter.entry then
            redis.call('HDEL', letter.hash, 'dead', 'error')
            redis.call('HSET', letter.hash, 'accepted_at', now, 'attempts', 0)
            schedule(letter.id, letter.upstream, 0)
            count = count + 1
        end
    end
    return count
end

function operations.drop()
    local count = 0
    for i = 3, #ARGV do count = count + delete(ARGV[i]) end
    return count
end

return {operations[ARGV[1]]() or false, garbage}
