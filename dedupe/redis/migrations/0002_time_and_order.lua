-- Before this runs, the outbox's `tidy` has listed the delayed messages of 0.1.0 as timers.
redis.call('HSETNX', KEYS[1], '2', '0.1.0')
