package store

import (
	"io"
	"time"
)

// Runs are ranges of a file, of one Length and Pitch apart, whose bytes lie end to end in Data.
// They do not overlap.
type Runs struct {
	Offset, Length, Pitch int64
	Data                  []byte
}

// OneRun returns the Runs of a single range.
func OneRun(offset int64, data []byte) Runs {
	length := max(int64(len(data)), 1)
	return Runs{offset, length, length, data}
}

// Count returns the number of runs.
func (r Runs) Count() int64 { return int64(len(r.Data)) / r.Length }

// Start returns the offset of a run.
func (r Runs) Start(run int64) int64 { return r.Offset + run*r.Pitch }

// End returns the offset at which the last run ends.
func (r Runs) End() int64 { return r.Start(r.Count()-1) + r.Length }

// Slice returns the runs from first on, and before end.
func (r Runs) Slice(first, end int64) Runs {
	return Runs{r.Start(first), r.Length, r.Pitch, r.Data[first*r.Length : end*r.Length]}
}

// RunsAtOnce is the most runs that Observe is shown at a time.
const RunsAtOnce = 64

// ReadRuns fills the runs with a call for each. The pool's locks cost many workers more than a short read
// does, so it takes them once for several.
func (f *File) ReadRuns(all Runs) error {
	const cachedBytes = 256 << 10 // so that Observe finds them in the cache
	step := max(1, min(RunsAtOnce, cachedBytes/all.Length))
	for first := int64(0); first < all.Count(); first += step {
		if outage := f.pool.outage.Load(); outage != nil {
			return *outage
		}
		runs := all.Slice(first, min(first+step, all.Count()))
		err := f.use(func(handle Reader) error { return f.readEach(handle, runs) })
		if err := f.afterRead(runs, err); err != nil {
			return err
		}
	}
	return nil
}

func (f *File) readEach(handle io.ReaderAt, runs Runs) error {
	start := time.Now()
	for i := range runs.Count() {
		if err := (Read{handle, runs.Start(i), runs.Slice(i, i+1).Data}).do(); err != nil {
			return err
		}
	}
	f.pool.stopwatch.note(int(runs.Length), time.Since(start)/time.Duration(runs.Count()))
	return nil
}
