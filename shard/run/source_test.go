package run

import (
	"context"
	"errors"
	"fmt"
	"hash/crc32"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// A large source has two tensors and a header. It is too large for the sample to see all of it.
const (
	largeHeader, largeTensor = 100, 4 << 20
	unsampled                = 100_000 // an offset in the first tensor
)

func largeSource(t *testing.T) string {
	path := filepath.Join(t.TempDir(), "source")
	must.OK(t, os.WriteFile(path, slices.Repeat([]byte{1, 2, 3, 4}, (largeHeader+2*largeTensor)/4), 0o666))
	return path
}

// openLarge plans a file for each tensor, as a new process would.
func openLarge(t *testing.T, path string) (*shard.Plan, Options) {
	pool := store.NewPool()
	t.Cleanup(func() { pool.Close() })
	file, values, shape := must.Get(pool.Open(path)), shard.Values{}, tensor.Shape{largeTensor}
	var planned []shard.File
	for i, name := range []string{"a", "b"} {
		info := tensor.Info{Name: name, DType: tensor.U8, Shape: shape}
		values[name] = shard.StoredView(tensor.View{Info: info, File: file, Offset: int64(largeHeader + i*largeTensor), Strides: []int{1}})
		planned = append(planned, must.Get(values.File(name, []shard.Placement{{Name: name, Expr: shard.Param(name, shape)}}, checksummedImage)))
	}
	o := options(quiet())
	o.Inputs, o.Workers, o.checkpointEvery = []Input{{File: file}}, 1, time.Hour
	return must.Get(shard.NewPlan(values, planned)), o
}

// flipQuietly changes a byte in place, and keeps the file's size and modification time.
func flipQuietly(t *testing.T, path string, offset int) {
	data, then := must.Get(os.ReadFile(path)), must.Get(os.Stat(path)).ModTime()
	data[offset] ^= 1
	must.OK(t, errors.Join(os.WriteFile(path, data, 0o666), os.Chtimes(path, then, then)))
}

// TestContentsDecideBetweenProcesses lets one process write the first tensor, and another the second.
func TestContentsDecideBetweenProcesses(t *testing.T) {
	for _, shared := range []bool{false, true} {
		for _, rewritten := range []bool{false, true} {
			t.Run(fmt.Sprint("shared=", shared, ",rewritten=", rewritten), func(t *testing.T) {
				source, dst := largeSource(t), filepath.Join(t.TempDir(), "out")
				ctx, cancel := context.WithCancel(t.Context())
				defer cancel()
				plan, o := openLarge(t, source)
				if shared {
					o.Part = Part{Index: 0, Count: 2}
				} else {
					o.Progress = func(done, _ int64) {
						if done > 0 {
							cancel()
						}
					}
				}
				_, _ = Run(ctx, plan, dst, o)
				if rewritten {
					flipQuietly(t, source, unsampled)
					flipQuietly(t, source, unsampled+largeTensor)
				} else {
					must.OK(t, errors.Join(os.Link(source, source+"2"), os.Remove(source), os.Chmod(source+"2", 0o444)))
					source += "2"
				}

				plan, o = openLarge(t, source)
				if o.Resume = true; shared {
					o.Part = Part{Index: 1, Count: 2}
				}
				result, err := Run(t.Context(), plan, dst, o)
				if !rewritten {
					if must.OK(t, err); result.Written != largeTensor {
						t.Errorf("wrote %d bytes, want one tensor", result.Written)
					}
					checkFinished(t, dst, undisturbed(t, plan))
					return
				}
				if !errors.Is(err, ErrSourceChanged) || store.Exists(dst) {
					t.Fatalf("got %v, want a refusal", err)
				}
				// The advice works, in the order in which the stale part comes last.
				o.Resume, o.Overwrite = false, true
				must.Get(Run(t.Context(), plan, dst, o))
				if shared {
					o.Part.Index = 0
					must.Get(Run(t.Context(), plan, dst, o))
				}
				checkFinished(t, dst, undisturbed(t, plan))
			})
		}
	}
}

func TestRecordedChecksumTakesNoSecondPass(t *testing.T) {
	for _, flipped := range []int{-1, 3, unsampled, unsampled + largeTensor} {
		source, dst := largeSource(t), filepath.Join(t.TempDir(), "out")
		recorded := &manifest.File{Size: largeHeader + 2*largeTensor, CRC32: manifest.Checksum(crc32.ChecksumIEEE(must.Get(os.ReadFile(source))))}
		if flipped >= 0 {
			flipQuietly(t, source, flipped)
		}
		var warnings []string
		var late int
		for index := range 2 {
			plan, o := openLarge(t, source)
			o.Part, o.Inputs[0].Recorded = Part{Index: index, Count: 2}, recorded
			o.Warn = func(warning string) { warnings = append(warnings, warning) }
			// From the part's last journal up to the verification, only the audit reads.
			file, d := o.Inputs[0].File.(*store.File), new(storetest.Faults)
			o.store = d.Local()
			d.OnCall = func(int) {
				if index == 1 && store.Exists(filepath.Join(dst+store.BesideStaging, "part-1.json")) && late == 0 {
					file.Observe = func(read store.Runs) { late += len(read.Data) }
				}
			}
			o.Verify = func(string) error { file.Observe = nil; return nil }
			must.Get(Run(t.Context(), plan, dst, o))
		}
		if late != largeHeader || (len(warnings) == 1) != (flipped >= 0) {
			t.Errorf("byte %d flipped: %d bytes were read afterwards, and the warnings are %q", flipped, late, warnings)
		}
	}
}

func TestDamagedRecordsAreWrittenAgain(t *testing.T) {
	plan, dst := newPlan(t, 1), filepath.Join(t.TempDir(), "out")
	must.OK(t, errors.Join(sharing(t, plan, dst, 0), os.WriteFile(filepath.Join(dst+store.BesideStaging, store.RunRecord), []byte(`{"format_version":99}`), 0o666)))
	must.Fail(t, sharing(t, plan, dst, 1), "newer release; start again with --overwrite")
	o := options(quiet())
	o.Overwrite, o.Part = true, Part{Index: 0, Count: 2}
	must.Get(Run(t.Context(), plan, dst, o))
	must.OK(t, os.Truncate(filepath.Join(dst+store.BesideStaging, "part-0.json"), 5))
	must.OK(t, errors.Join(sharing(t, plan, dst, 1), sharing(t, plan, dst, 0)))
	checkFinished(t, dst, undisturbed(t, plan))
}
