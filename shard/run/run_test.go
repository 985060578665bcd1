package run

import (
	"bytes"
	"context"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"errors"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func TestTermsCombineInAnyOrder(t *testing.T) {
	r := rand.New(rand.NewPCG(1, 1))
	for range 50 {
		data := make([]byte, r.IntN(200_000))
		var terms uint32
		for end := len(data); end > 0; {
			start := r.IntN(end)
			if r.IntN(3) > 0 { // The rest stays zero, and is never seen.
				_, _ = rand.NewChaCha8([32]byte{byte(start)}).Read(data[start:end])
				terms ^= term(data[start:end], int64(len(data)-end))
			}
			end = start
		}
		if got, want := checksum(terms, int64(len(data))), crc32.ChecksumIEEE(data); got != want {
			t.Fatalf("%d bytes: CRC %08x, want %08x", len(data), got, want)
		}
	}
}

func TestFramesGetTheTensorsCRCs(t *testing.T) {
	plan := newPlan(t, 1)
	written := undisturbed(t, plan)
	for _, file := range plan.Files {
		for i, info := range file.Tensors {
			data := []byte(written[file.Path][file.Image.Offsets[i]:])
			if binary.LittleEndian.Uint32(data[info.Size()+1:]) != crc32.ChecksumIEEE(data[:info.Size()]) {
				t.Errorf("%s: %s has the wrong CRC", file.Path, info.Name)
			}
		}
	}
}

func TestCheck(t *testing.T) {
	dst := filepath.Join(t.TempDir(), "out")
	must.Get(Run(t.Context(), newPlan(t, 1), dst, options(nil)))
	if checked := must.Get(Check(t.Context(), dst, nil)); len(checked.Problems) > 0 || checked.Files != ranks+1 {
		t.Fatalf("%+v", checked)
	}
	flipped := filepath.Join(dst, "release/rank0/weights")
	data := must.Get(os.ReadFile(flipped))
	data[100] ^= 4
	must.OK(t, errors.Join(os.WriteFile(flipped, data, 0o666), os.Remove(filepath.Join(dst, "release/rank1/weights")), os.Truncate(filepath.Join(dst, marker), 2)))
	var got []string
	for _, p := range must.Get(Check(t.Context(), dst, nil)).Problems {
		got = append(got, p.Path+" "+strings.Fields(p.Problem)[0])
	}
	if want := []string{"tracker 2", "release/rank0/weights CRC-32", "release/rank1/weights missing"}; !slices.Equal(got, want) {
		t.Errorf("got %q, want %q", got, want)
	}
}

func TestDestinationIsProtected(t *testing.T) {
	plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
	overwriting := options(nil)
	overwriting.Overwrite = true
	must.Get(Run(t.Context(), newPlan(t, 2), dst, options(nil)))
	before := storetest.Contents(dst)

	_, err := Run(t.Context(), plan, dst, options(nil))
	must.Fail(t, err, "--overwrite")
	_, err = Run(t.Context(), plan, dst, resuming(options(nil)))
	must.Fail(t, err, "--overwrite") // the same files and sizes, but other weights

	failing := overwriting
	failing.Verify = func(string) error { return errors.New("wrong") }
	_, err = Run(t.Context(), plan, dst, failing)
	must.Fail(t, err, "wrong")
	if !maps.Equal(before, storetest.Contents(dst)) || !store.Exists(filepath.Join(dst, store.InsideStaging, store.DataDir, marker)) {
		t.Fatal("a failed verification must keep both the old output and the staging")
	}

	must.OK(t, os.WriteFile(filepath.Join(dst, "release", "trained"), nil, 0o666))
	_, err = Run(t.Context(), plan, dst, overwriting)
	must.Fail(t, err, "release/trained")
	_, err = Run(t.Context(), plan, filepath.Join(dst, "release"), overwriting)
	must.Fail(t, err, "not an output of moeckpt")

	other := filepath.Join(t.TempDir(), "other")
	must.OK(t, os.MkdirAll(filepath.Join(other+store.BesideStaging, "notes"), 0o777))
	_, err = Run(t.Context(), plan, other, overwriting)
	must.Fail(t, err, "in the way")
}

func TestResumeRefusesChanges(t *testing.T) {
	plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
	_, err := Run(t.Context(), plan, dst, options(failing(30)))
	must.Fail(t, err, "injected")
	for want, change := range map[string]func(*Options){
		"go on with --resume": func(o *Options) { o.Resume = false },
		"other options":       func(o *Options) { o.Settings = "other" },
		"has changed":         func(o *Options) { o.Source = "other" },
		"begun in 1 parts":    func(o *Options) { o.Part = Part{Index: 1, Count: 2} },
	} {
		o := resuming(options(nil))
		change(&o)
		_, err := Run(t.Context(), plan, dst, o)
		must.Fail(t, err, want)
	}
	o := options(nil)
	o.Overwrite, o.Source = true, "other"
	changed := newPlan(t, 2)
	must.Get(Run(t.Context(), changed, dst, o))
	checkFinished(t, dst, undisturbed(t, changed))
}

// Version 2 cut a plan into other jobs, so its list of those done holds only where the contents bear it out.
func TestAJournalOfOtherJobsIsNotTrusted(t *testing.T) {
	for _, sameJobs := range []bool{true, false} {
		plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
		ctx, cancel := context.WithCancel(t.Context())
		o := options(quiet())
		o.checkpointEvery, o.Workers = time.Hour, 1
		o.Progress = func(done, total int64) {
			if 2*done >= total {
				cancel()
			}
		}
		_, err := Run(ctx, plan, dst, o)
		must.Fail(t, err, "canceled")
		for _, name := range []string{store.RunRecord, journalName(0)} {
			path, record := filepath.Join(dst+store.BesideStaging, name), map[string]any{}
			must.OK(t, json.Unmarshal(must.Get(os.ReadFile(path)), &record))
			record["format_version"] = 2
			if done, ok := record["done"].(string); ok && !sameJobs {
				record["done"] = bytes.Repeat([]byte{0xff}, len(must.Get(base64.StdEncoding.DecodeString(done))))
			}
			must.OK(t, os.WriteFile(path, must.Get(json.Marshal(record)), 0o666))
		}
		result := must.Get(Run(t.Context(), plan, dst, resuming(options(quiet()))))
		if half := int64(parameters * rows * columns / 2); sameJobs != (result.Written == half) {
			t.Errorf("with the same jobs %v, wrote %d bytes; half is %d", sameJobs, result.Written, half)
		}
		checkFinished(t, dst, undisturbed(t, plan))
	}
}

func TestTwoRunsExcludeEachOther(t *testing.T) {
	dst, o := filepath.Join(t.TempDir(), "out"), options(nil)
	o.Verify = func(string) error {
		overwriting := options(nil)
		overwriting.Overwrite = true
		for _, second := range []Options{options(nil), resuming(options(nil)), overwriting} {
			_, err := Run(t.Context(), newPlan(t, 1), dst, second)
			must.Fail(t, err, "another run is writing")
		}
		return nil
	}
	must.Get(Run(t.Context(), newPlan(t, 1), dst, o))
	checkFinished(t, dst, undisturbed(t, newPlan(t, 1)))
}

func TestFreeSpaceIsCheckedFirst(t *testing.T) {
	dst := filepath.Join(t.TempDir(), "out")
	shape := tensor.Shape{1 << 23, 1 << 24}
	values := shard.Values{"w": shard.Constant(tensor.Block{Data: []byte{1}, DType: tensor.U8, Shape: shape, Strides: []int{0, 0}})}
	file := must.Get(values.File("huge", []shard.Placement{{Name: "w", Expr: shard.Param("w", shape)}}, checksummedImage))
	_, err := Run(t.Context(), must.Get(shard.NewPlan(values, []shard.File{file})), dst, options(nil))
	if must.Fail(t, err, "needs 140.7 TB"); store.Exists(dst + store.BesideStaging) {
		t.Error("the staging is left")
	}
}

func TestPartsGiveTheSameBytes(t *testing.T) {
	want := undisturbed(t, newPlan(t, 1))
	for round := range 40 / stride() {
		parts, dst := 2+round%5, filepath.Join(t.TempDir(), "out")
		newStore := quiet
		if round%3 == 0 {
			memory, bucket := storetest.NewMemory()
			dst, newStore = bucket+"/out", func() store.Store { return memory }
		} else if round%2 == 0 {
			must.OK(t, os.Mkdir(dst, 0o777))
		}
		var group sync.WaitGroup
		var verified atomic.Int32
		for index := range parts {
			plan, o := newPlan(t, 1), options(newStore())
			o.Part, o.Verify = Part{Index: index, Count: parts}, func(string) error { verified.Add(1); return nil }
			group.Go(func() {
				if _, err := Run(t.Context(), plan, dst, o); err != nil {
					t.Errorf("part %d of %d: %v", index, parts, err)
				}
			})
		}
		group.Wait()
		if checkFinished(t, dst, want); verified.Load() != 1 {
			t.Fatalf("verified %d times", verified.Load())
		}
	}
}

func environment(text string) func(string) string {
	return func(name string) string {
		for word := range strings.FieldsSeq(text) {
			if value, found := strings.CutPrefix(word, name+"="); found {
				return value
			}
		}
		return ""
	}
}

func TestArrayTaskIsRerunAlone(t *testing.T) {
	plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
	task := func(id, least, most string, s store.Store) (*Result, error) {
		o := options(s)
		o.Part = must.Get(ParsePart("auto", environment("SLURM_ARRAY_TASK_ID="+id+" SLURM_ARRAY_TASK_MIN="+least+" SLURM_ARRAY_TASK_MAX="+most)))
		return Run(t.Context(), plan, dst, o)
	}
	_, err := task("1", "1", "3 SLURM_ARRAY_TASK_COUNT=2", nil)
	must.Fail(t, err, "consecutive")
	must.Get(task("1", "1", "3", nil))
	_, err = task("2", "1", "3", failing(10))
	must.Fail(t, err, "injected")
	if result := must.Get(task("3", "1", "3", nil)); result.Published || !slices.Equal(result.Waiting, []int{1}) {
		t.Fatalf("%+v, want to wait for part 1", result)
	}
	if result := must.Get(task("2", "2", "2", nil)); !result.Published || result.Part.Index != 1 || result.Part.Count != 3 {
		t.Fatalf("%+v, want part 1 of 3 to publish", result)
	}
	checkFinished(t, dst, undisturbed(t, plan))
}

func TestParsePart(t *testing.T) {
	for env, want := range map[string][2]int{
		"RANK=3 WORLD_SIZE=8 SLURM_PROCID=0 SLURM_STEP_NUM_TASKS=1":                                                 {3, 8},
		"JOB_COMPLETION_INDEX=2 JOB_COMPLETIONS=4":                                                                  {2, 4},
		"SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2 SLURM_NTASKS=16":                                                     {1, 2},
		"SLURM_ARRAY_TASK_ID=2 SLURM_ARRAY_TASK_MIN=0 SLURM_ARRAY_TASK_MAX=3 SLURM_PROCID=1 SLURM_STEP_NUM_TASKS=2": {5, 8},
		"SLURM_JOB_ID=7 SLURM_NTASKS=4":                                                                             {0, 1},
		"JOB_COMPLETION_INDEX=2":                                                                                    {},
		"RANK=8 WORLD_SIZE=8":                                                                                       {},
		"":                                                                                                          {},
	} {
		part, err := ParsePart("Auto", environment(env))
		if refused := want == [2]int{}; refused != (err != nil) || !refused && [2]int{part.Index, part.Count} != want {
			t.Errorf("%q: got %+v, %v, want %v", env, part, err, want)
		}
	}
	for _, bad := range []string{"2/2", "-1/2", "1", "a/b", "0/2000000000"} {
		if _, err := ParsePart(bad, nil); err == nil {
			t.Errorf("%s was accepted", bad)
		}
	}
}
