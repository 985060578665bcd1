package run

import (
	"cmp"
	"slices"
	"sync"

	"github.com/moeckpt/moeckpt/shard"
)

// A schedule spreads workers over files, because writes to one file take a lock. Each file has a
// lane of jobs. A worker keeps to its lane, so that few files are open and each is written in order.
type schedule struct {
	jobs  []shard.Job
	mu    sync.Mutex
	lanes []*lane
	// waiting holds the lanes that no worker has entered, the longest last.
	waiting []*lane
}

type lane struct {
	jobs    []int
	bytes   int64
	workers int
}

func newSchedule(jobs []shard.Job, files int, skip func(job int) bool) *schedule {
	lanes := make([]lane, files)
	for i, job := range jobs {
		if !skip(i) {
			shortest := slices.MinFunc(job.Files, func(a, b int) int { return cmp.Compare(lanes[a].bytes, lanes[b].bytes) })
			lanes[shortest].jobs = append(lanes[shortest].jobs, i)
			lanes[shortest].bytes += job.Bytes
		}
	}
	s := &schedule{jobs: jobs}
	for i := range lanes {
		if len(lanes[i].jobs) > 0 {
			s.waiting = append(s.waiting, &lanes[i])
		}
	}
	slices.SortStableFunc(s.waiting, func(a, b *lane) int { return cmp.Compare(a.bytes, b.bytes) })
	return s
}

// next returns the next job for a worker that was in a lane (nil at first), and the job's lane.
// That is nil when no job is left.
func (s *schedule) next(current *lane) (int, *lane) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if current == nil || len(current.jobs) == 0 {
		if current = s.enter(); current == nil {
			return 0, nil
		}
	}
	job := current.jobs[0]
	current.jobs, current.bytes = current.jobs[1:], current.bytes-s.jobs[job].Bytes
	return job, current
}

// enter picks a lane of its own for a worker or, failing that, the one that would finish last.
func (s *schedule) enter() *lane {
	s.lanes = slices.DeleteFunc(s.lanes, func(l *lane) bool { return len(l.jobs) == 0 })
	if last := len(s.waiting) - 1; last >= 0 {
		s.lanes, s.waiting = append(s.lanes, s.waiting[last]), s.waiting[:last]
		s.lanes[len(s.lanes)-1].workers++
		return s.lanes[len(s.lanes)-1]
	}
	if len(s.lanes) == 0 {
		return nil
	}
	slowest := slices.MaxFunc(s.lanes, func(a, b *lane) int {
		return cmp.Compare(a.bytes/int64(a.workers), b.bytes/int64(b.workers))
	})
	slowest.workers++
	return slowest
}
