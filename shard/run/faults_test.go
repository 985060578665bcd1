package run

import (
	"context"
	"errors"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/shard"
)

// A destination is a store, and one of the states of DST from which a run may start.
type destination struct {
	name              string
	memory, overwrite bool
	prepare           func(t *testing.T, dst string)
}

func writeEarlier(t *testing.T, dst string) {
	o := options(nil)
	o.NoSync = true
	must.Get(Run(t.Context(), newPlan(t, 2), dst, o))
}

var destinations = []destination{
	{"absent", false, false, func(*testing.T, string) {}},
	{"empty", false, false, func(t *testing.T, dst string) { must.OK(t, os.Mkdir(dst, 0o777)) }},
	{"earlier output", false, true, writeEarlier},
	{"object store", true, false, func(*testing.T, string) {}},
	{"earlier objects", true, true, writeEarlier},
}

// survive lets a run fail, and requires that DST never looks finished unless it is right, and that
// a resumed run makes it so. It reports whether the fault was reached.
func survive(t *testing.T, plan *shard.Plan, want map[string]string, to destination, f *storetest.Faults, crash bool) bool {
	t.Helper()
	dst, faulty, sound := filepath.Join(t.TempDir(), "out"), f.Local(), quiet()
	if to.memory {
		memory, bucket := storetest.NewMemory()
		dst, faulty, sound = bucket+"/out", f.Wrap(memory), memory
	}
	to.prepare(t, dst)
	before := storetest.Contents(dst)
	o := options(faulty)
	o.Overwrite = to.overwrite
	_, err := Run(t.Context(), plan, dst, o)
	if crash {
		f.Crash()
	}
	got := storetest.Contents(dst)
	if _, looksFinished := got[marker]; (looksFinished || err == nil) && !maps.Equal(got, want) && (err == nil || !maps.Equal(got, before)) {
		t.Fatalf("%s, fault at call %d: a wrong output looks finished (%v)", to.name, f.At, err)
	}
	if !f.Die && !to.memory && !maps.Equal(got, before) && !maps.Equal(got, want) {
		t.Fatalf("%s, error at call %d: DST holds neither what it did nor the new output (%v)", to.name, f.At, err)
	}
	o.store = sound
	if _, err := Run(t.Context(), plan, dst, resuming(o)); err != nil {
		t.Fatalf("%s, fault at call %d: resuming: %v", to.name, f.At, err)
	}
	checkFinished(t, dst, want)
	return f.Reached()
}

// sharing runs one of two parts.
func sharing(t *testing.T, plan *shard.Plan, dst string, index int) error {
	o := options(quiet())
	o.Part = Part{Index: index, Count: 2}
	_, err := Run(t.Context(), plan, dst, o)
	return err
}

func TestDestinationMadeBetweenParts(t *testing.T) {
	plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
	must.OK(t, errors.Join(sharing(t, plan, dst, 0), os.Mkdir(dst, 0o777)))
	if !Unfinished(dst) {
		t.Error("the output does not count as unfinished")
	}
	must.OK(t, sharing(t, plan, dst, 1))
	checkFinished(t, dst, undisturbed(t, plan))
}

func TestLostFilesAreNoticed(t *testing.T) {
	plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
	must.OK(t, errors.Join(sharing(t, plan, dst, 0), os.RemoveAll(filepath.Join(dst+store.BesideStaging, store.DataDir, "release"))))
	if must.Fail(t, sharing(t, plan, dst, 1), "since part 0 wrote it"); store.Exists(dst) {
		t.Fatal("the output was published")
	}
	must.OK(t, sharing(t, plan, dst, 0))
	checkFinished(t, dst, undisturbed(t, plan))

	must.OK(t, os.WriteFile(filepath.Join(dst, marker), []byte("100"), 0o666)) // as training does
	must.OK(t, sharing(t, plan, dst, 0))
	must.OK(t, os.Remove(filepath.Join(dst, "release/rank1/weights")))
	must.Fail(t, sharing(t, plan, dst, 0), "rank1/weights has gone")
}

func TestFilesAddedAfterACrashAreNeverRemoved(t *testing.T) {
	plan := newPlan(t, 1)
	for call, reached := 1, true; reached; call += stride() {
		dst, d := filepath.Join(t.TempDir(), "out"), new(storetest.Faults)
		writeEarlier(t, dst)
		o := options(d.Local())
		o.Overwrite, o.Verify = true, func(string) error {
			d.At, d.Die = d.Calls()+call, true
			return nil
		}
		_, _ = Run(t.Context(), plan, dst, o)
		reached = d.Reached()

		trained := filepath.Join(dst, "trained")
		must.OK(t, os.WriteFile(trained, nil, 0o666))
		o.store, o.Verify = quiet(), nil
		if _, err := Run(t.Context(), plan, dst, resuming(o)); !store.Exists(trained) {
			t.Fatalf("after a crash at call %d of publishing, a file was removed (%v)", call, err)
		}
	}
}

// unremovable is a disk on which nothing can be removed once it is armed.
type unremovable struct {
	store.Disk
	armed bool
}

func (d *unremovable) RemoveAll(path string) error {
	if d.armed {
		return &os.PathError{Op: "remove", Path: path, Err: os.ErrPermission}
	}
	return d.Disk.RemoveAll(path)
}

func TestFailedCleanUpOnlyWarns(t *testing.T) {
	plan := newPlan(t, 1)
	for _, to := range destinations[:3] {
		dst, d, warned := filepath.Join(t.TempDir(), "out"), &unremovable{}, false
		to.prepare(t, dst)
		o := options(store.Local{WrapDisk: func(disk store.Disk) store.Disk { d.Disk = disk; return d }})
		o.NoSync = true
		o.Overwrite, o.Warn, o.Verify = to.overwrite, func(string) { warned = true }, func(string) error { d.armed = true; return nil }
		if result := must.Get(Run(t.Context(), plan, dst, o)); !result.Published || !warned || Unfinished(dst) {
			t.Fatalf("%s: %+v, warned: %v, unfinished: %v", to.name, result, warned, Unfinished(dst))
		}
		must.Get(Run(t.Context(), plan, dst, resuming(options(quiet()))))
		checkFinished(t, dst, undisturbed(t, plan))
	}
}

func TestOutputChangedDuringTheRunIsKept(t *testing.T) {
	dst, o := filepath.Join(t.TempDir(), "out"), options(quiet())
	must.Get(Run(t.Context(), newPlan(t, 2), dst, o))
	var trained map[string]string
	o.Overwrite, o.Verify = true, func(string) error {
		flipQuietly(t, filepath.Join(dst, "release/rank1/weights"), 9)
		trained = storetest.Contents(dst)
		return nil
	}
	if _, err := Run(t.Context(), newPlan(t, 1), dst, o); !errors.Is(err, ErrExists) || !maps.Equal(trained, storetest.Contents(dst)) {
		t.Fatalf("got %v, want a refusal that changes nothing", err)
	}
}

func TestErrorAtEachCall(t *testing.T) {
	plan := newPlan(t, 1)
	want := undisturbed(t, plan)
	for _, to := range destinations {
		t.Run(to.name, func(t *testing.T) {
			t.Parallel()
			plan := newPlan(t, 1)
			call := 1
			for survive(t, plan, want, to, &storetest.Faults{At: call}, false) {
				call += stride()
			}
			if call < 50 {
				t.Errorf("only %d calls were made", call)
			}
		})
	}
}

func TestKillAndCrashAtSeededPoints(t *testing.T) {
	plan, r := newPlan(t, 1), rand.New(rand.NewPCG(7, 7))
	want := undisturbed(t, plan)
	counter := new(storetest.Faults)
	must.Get(Run(t.Context(), plan, filepath.Join(t.TempDir(), "out"), options(counter.Local())))
	for kills := 0; kills < 300/stride(); {
		d := &storetest.Faults{At: 1 + r.IntN(counter.Calls()+20), Die: true}
		if survive(t, plan, want, destinations[kills%len(destinations)], d, kills%2 == 0) {
			kills++
		}
	}
}

func TestResumeRedoesOnlyWhatWasNotDurable(t *testing.T) {
	plan := newPlan(t, 1)
	want, dst := undisturbed(t, plan), filepath.Join(t.TempDir(), "out")
	ctx, cancel := context.WithCancel(t.Context())
	o := options(quiet())
	o.checkpointEvery = time.Hour // A stop in the middle of a checkpoint abandons it.
	o.Workers, o.Progress = 1, func(done, total int64) {
		if 2*done >= total {
			cancel()
		}
	}
	var stopped *Stopped
	if _, err := Run(ctx, plan, dst, o); !errors.Is(err, context.Canceled) || !errors.As(err, &stopped) || !Unfinished(dst) || !Unfinished(stopped.Staging) {
		t.Fatalf("got %v, want a stopped run", err)
	}
	result := must.Get(Run(t.Context(), plan, dst, resuming(options(quiet()))))
	if half := int64(parameters * rows * columns / 2); result.Written != half {
		t.Errorf("wrote %d bytes, want the %d that were left", result.Written, half)
	}
	checkFinished(t, dst, want)
}

func TestDamagedSourceNeverPublishes(t *testing.T) {
	for _, damage := range []int{5, rows*columns + 5 /* unused row */, (parameters-1)*(rows+1)*columns + 9} {
		plan := newPlan(t, 1, damage)
		// An interruption must not let data that was already written escape the check.
		for stopAt := 10; stopAt < 70; stopAt += 3 * stride() {
			ctx, cancel := context.WithCancel(t.Context())
			dst, d := filepath.Join(t.TempDir(), "out"), &storetest.Faults{OnCall: func(call int) {
				if call == stopAt {
					cancel()
				}
			}}
			_, _ = Run(ctx, plan, dst, options(d.Local()))
			cancel()
			_, err := Run(t.Context(), plan, dst, resuming(options(quiet())))
			if must.Fail(t, err, "damaged after it was saved"); store.Exists(dst) {
				t.Fatal("the output was published")
			}
		}
	}
}
