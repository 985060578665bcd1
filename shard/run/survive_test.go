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

	"github.com/moeckpt/moeckpt/shard"
)

// A destination prepares DST in one of the states from which a run may start.
type destination struct {
	name      string
	overwrite bool
	prepare   func(t *testing.T, dst string)
}

var destinations = []destination{
	{"absent", false, func(*testing.T, string) {}},
	{"empty", false, func(t *testing.T, dst string) { ok(t, os.Mkdir(dst, 0o777)) }},
	{"earlier output", true, func(t *testing.T, dst string) {
		must(Run(t.Context(), newPlan(t, 2), dst, options(newFaultyDisk(never))))
	}},
}

// survive lets a run fail on a disk, and requires that DST never looks finished unless it is right,
// and that a resumed run makes it so. It reports whether the fault was reached.
func survive(t *testing.T, plan *shard.Plan, want map[string]string, to destination, d *faultyDisk, crash bool) bool {
	t.Helper()
	dst := filepath.Join(t.TempDir(), "out")
	to.prepare(t, dst)
	before := contents(t, dst)
	o := options(d)
	o.Overwrite = to.overwrite
	_, err := Run(t.Context(), plan, dst, o)
	if crash {
		d.crash(t)
	}
	got := contents(t, dst)
	if _, looksFinished := got[marker]; (looksFinished || err == nil) && !maps.Equal(got, want) && (err == nil || !maps.Equal(got, before)) {
		t.Fatalf("%s, fault at call %d: a wrong output looks finished (%v)", to.name, d.failAt, err)
	}
	if !d.die && !maps.Equal(got, before) && !maps.Equal(got, want) {
		t.Fatalf("%s, error at call %d: DST holds neither what it did nor the new output (%v)", to.name, d.failAt, err)
	}
	o.disk = newFaultyDisk(never)
	if _, err := Run(t.Context(), plan, dst, resuming(o)); err != nil {
		t.Fatalf("%s, fault at call %d: resuming: %v", to.name, d.failAt, err)
	}
	checkFinished(t, dst, want)
	return d.failed()
}

// sharing runs one of two parts.
func sharing(t *testing.T, plan *shard.Plan, dst string, index int) error {
	o := options(newFaultyDisk(never))
	o.Part = Part{Index: index, Count: 2}
	_, err := Run(t.Context(), plan, dst, o)
	return err
}

func TestDestinationMadeBetweenParts(t *testing.T) {
	plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
	ok(t, errors.Join(sharing(t, plan, dst, 0), os.Mkdir(dst, 0o777)))
	if !Unfinished(dst) {
		t.Error("the output does not count as unfinished")
	}
	ok(t, sharing(t, plan, dst, 1))
	checkFinished(t, dst, undisturbed(t, plan))
}

func TestLostFilesAreNoticed(t *testing.T) {
	plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
	ok(t, errors.Join(sharing(t, plan, dst, 0), os.RemoveAll(filepath.Join(dst+besideSuffix, dataName, "release"))))
	if wantError(t, sharing(t, plan, dst, 1), "since part 0 wrote it"); exists(dst) {
		t.Fatal("the output was published")
	}
	ok(t, sharing(t, plan, dst, 0))
	checkFinished(t, dst, undisturbed(t, plan))

	ok(t, os.WriteFile(filepath.Join(dst, marker), []byte("100"), 0o666)) // as training does
	ok(t, sharing(t, plan, dst, 0))
	ok(t, os.Remove(filepath.Join(dst, "release/rank1/weights")))
	wantError(t, sharing(t, plan, dst, 0), "rank1/weights has gone")
}

func TestFilesAddedAfterACrashAreNeverRemoved(t *testing.T) {
	plan := newPlan(t, 1)
	for call, reached := 1, true; reached; call += stride() {
		dst, d := filepath.Join(t.TempDir(), "out"), newFaultyDisk(never)
		must(Run(t.Context(), newPlan(t, 2), dst, options(d)))
		o := options(d)
		o.Overwrite, o.Verify = true, func(string) error {
			d.failAt, d.die = d.calls+call, true
			return nil
		}
		_, _ = Run(t.Context(), plan, dst, o)
		reached = d.failed()

		trained := filepath.Join(dst, "trained")
		ok(t, os.WriteFile(trained, nil, 0o666))
		o.disk, o.Verify = newFaultyDisk(never), nil
		if _, err := Run(t.Context(), plan, dst, resuming(o)); !exists(trained) {
			t.Fatalf("after a crash at call %d of publishing, a file was removed (%v)", call, err)
		}
	}
}

// unremovable is a disk on which a staging's contents cannot be removed once it is armed.
type unremovable struct {
	disk
	armed bool
}

func (d *unremovable) removeAll(path string) error {
	if d.armed {
		return &os.PathError{Op: "remove", Path: path, Err: os.ErrPermission}
	}
	return d.disk.removeAll(path)
}

func TestFailedCleanUpOnlyWarns(t *testing.T) {
	plan := newPlan(t, 1)
	for _, to := range destinations {
		dst, d, warned := filepath.Join(t.TempDir(), "out"), &unremovable{disk: newFaultyDisk(never)}, false
		to.prepare(t, dst)
		o := options(d)
		o.Overwrite, o.Warn, o.Verify = to.overwrite, func(string) { warned = true }, func(string) error { d.armed = true; return nil }
		if result := must(Run(t.Context(), plan, dst, o)); !result.Published || !warned || Unfinished(dst) {
			t.Fatalf("%s: %+v, warned: %v, unfinished: %v", to.name, result, warned, Unfinished(dst))
		}
		must(Run(t.Context(), plan, dst, resuming(options(newFaultyDisk(never)))))
		checkFinished(t, dst, undisturbed(t, plan))
	}
}

func TestOutputChangedDuringTheRunIsKept(t *testing.T) {
	dst, o := filepath.Join(t.TempDir(), "out"), options(newFaultyDisk(never))
	must(Run(t.Context(), newPlan(t, 2), dst, o))
	var trained map[string]string
	o.Overwrite, o.Verify = true, func(string) error {
		flipQuietly(t, filepath.Join(dst, "release/rank1/weights"), 9)
		trained = contents(t, dst)
		return nil
	}
	if _, err := Run(t.Context(), newPlan(t, 1), dst, o); !errors.Is(err, ErrExists) || !maps.Equal(trained, contents(t, dst)) {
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
			for survive(t, plan, want, to, newFaultyDisk(call), false) {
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
	counter := newFaultyDisk(never)
	must(Run(t.Context(), plan, filepath.Join(t.TempDir(), "out"), options(counter)))
	for kills := 0; kills < 200/stride(); {
		d := newFaultyDisk(1 + r.IntN(counter.calls+20))
		d.die = true
		if survive(t, plan, want, destinations[kills%len(destinations)], d, kills%2 == 0) {
			kills++
		}
	}
}

func TestResumeRedoesOnlyWhatWasNotDurable(t *testing.T) {
	plan := newPlan(t, 1)
	want, dst := undisturbed(t, plan), filepath.Join(t.TempDir(), "out")
	ctx, cancel := context.WithCancel(t.Context())
	o := options(newFaultyDisk(never))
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
	result := must(Run(t.Context(), plan, dst, resuming(options(newFaultyDisk(never)))))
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
			dst, d := filepath.Join(t.TempDir(), "out"), newFaultyDisk(never)
			_, _ = Run(cancelAt(t, d, stopAt), plan, dst, options(d))
			_, err := Run(t.Context(), plan, dst, resuming(options(newFaultyDisk(never))))
			if wantError(t, err, "damaged after it was saved"); exists(dst) {
				t.Fatal("the output was published")
			}
		}
	}
}
