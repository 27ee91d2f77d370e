"""How Redis divides a rate limit among the workers that want it.

A limit is a hash. Each worker has a field, `<want> <share> <hungry> <expiry>`, in
millionths of the rate. `sums` keeps their totals, so that a turn takes constant time.
"""

from collections.abc import Sequence
from typing import NamedTuple

from ._link import Link

_WHOLE = 1_000_000

# Max-min fairness. A worker that wants less than an even part of what is left gets it.
# The hungry ones split the rest. Nobody gets what another has not yet given up.
# Calls come unevenly, so part of the shares goes unused. The hungry get that as a bonus
# one period later. It is capped, since a lull must not be paid back as a flood.
_DIVIDE = """
local WHOLE, me, period = 1000000, ARGV[1], tonumber(ARGV[3])
local time = redis.call('TIME')
local now = time[1] * 1000 + math.floor(time[2] / 1000)
local life = 3 * period + 1000
local workers = redis.call('PUBSUB', 'NUMSUB', ARGV[2])[2]
local results = {}

local function parse(text)
  local want, share, hungry, expiry = string.match(text, '^(%d+) (%d+) ([01]) (%d+)$')
  if want and want + 0 <= WHOLE and share + 0 <= WHOLE then
    return {want + 0, share + 0, hungry + 0, expiry + 0}
  end
end

for i, key in ipairs(KEYS) do
  local want, ceiling = tonumber(ARGV[3 * i + 1]), tonumber(ARGV[3 * i + 2])
  local unused, garbage = tonumber(ARGV[3 * i + 3]), 0
  local found = redis.pcall('HMGET', key, 'sums', me)
  if found.err then
    garbage, found = redis.call('DEL', key), {false, false}
  end
  local last, spare, swept, members, modest, hungry, given =
    string.match(found[1] or '', '^(%d+) (%d+) (%d+) (%d+) (%d+) (%d+) (%d+)$')
  if last and hungry + 0 > 0 then
    local unclaimed = math.max(0, WHOLE - given) * math.max(0, now - last) / period
    spare = math.floor(math.min(WHOLE / 2, spare + unused + unclaimed))
  else
    spare = 0
  end
  local function count(entry, sign)
    members, given = members + sign, given + sign * entry[2]
    modest = modest + sign * entry[1] * (1 - entry[3])
    hungry = hungry + sign * entry[3]
  end

  local mine = found[2] and parse(found[2])
  if (found[1] and not swept) or (found[2] and not mine) then garbage = 1 end
  if garbage == 0 and swept and math.abs(now - swept) <= period then
    members, modest, hungry, given = members + 0, modest + 0, hungry + 0, given + 0
    if mine then count(mine, -1) end
  else
    swept, members, modest, hungry, given = now, 0, 0, 0, 0
    local all = redis.call('HGETALL', key)
    for j = 1, #all, 2 do
      if all[j] ~= 'sums' and all[j] ~= me then
        local entry = parse(all[j + 1])
        if entry and entry[4] > now then
          count(entry, 1)
        else
          redis.call('HDEL', key, all[j])
          garbage = entry and garbage or 1
        end
      end
    end
  end

  local most = math.max((WHOLE - modest) / math.max(1, hungry + 1),
                        WHOLE / math.max(1, members + 1))
  local share = math.min(want, most)
  if hungry == 0 and want <= most then
    -- Idle workers count too, so that each finds its part free when it wakes.
    share = want + math.max(0, WHOLE - modest - want) / math.max(workers, members + 1)
  end
  share = math.floor(math.max(0, math.min(share, ceiling, WHOLE - given)))
  local bonus = 0
  if want > most then
    -- More than an even part, as some of the hungry are so only for a moment.
    local part = 4 * spare / math.max(4, hungry + 1)
    bonus = math.min(part, want - share, ceiling - share)
    bonus = math.floor(math.max(0, bonus))
  end
  if want > 0 then
    local entry = {want, share, want > most and 1 or 0, now + life}
    count(entry, 1)
    redis.call('HSET', key, me, string.format('%d %d %d %.0f', unpack(entry)))
  else
    redis.call('HDEL', key, me)
  end
  redis.call('HSET', key, 'sums', string.format('%.0f %d %.0f %d %d %d %d',
    now, spare - bonus, swept, members, modest, hungry, given))
  if redis.call('PTTL', key) < life then redis.call('PEXPIRE', key, life) end
  results[i] = {garbage, share, bonus, math.floor(most)}
end
return {workers, results}
"""


class Bid(NamedTuple):
    key: str
    want: float  # A part of the whole rate, like all below. 0 gives the share up.
    ceiling: float
    unused: float  # Tokens that it had no use for, as a share that lasts one period.


class Grant(NamedTuple):
    share: float
    bonus: float  # For this period only.
    prospect: float  # What the worker could have if it wanted more.


async def divide(
    link: Link, worker: str, channel: str, period: float, bids: Sequence[Bid]
) -> tuple[int, list[Grant]]:
    """The size of the fleet, and a grant for each bid. It lapses in three periods."""
    args: list[str | int] = [worker, channel, round(period * 1000)]
    for bid in bids:
        want = max(1, round(bid.want * _WHOLE)) if bid.want else 0
        args += want, round(bid.ceiling * _WHOLE), round(bid.unused * _WHOLE)
    workers, results = await link.script(_DIVIDE, [bid.key for bid in bids], args)
    grants = []
    for bid, (garbage, *parts) in zip(bids, results, strict=True):
        if garbage:
            link.complain(f"Replaced garbage in {bid.key}")
        grants.append(Grant(*(part / _WHOLE for part in parts)))
    return workers, grants
