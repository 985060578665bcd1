package run

import (
	"context"
	"encoding/binary"
	"hash/crc32"
	"io/fs"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/internal/files"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	marker            = "tracker"
	rows, columns     = 16, 64
	parameters, ranks = 6, 3
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func ok(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// checksummedImage follows each tensor with its CRC, as a zip does.
func checksummedImage(tensors []tensor.Info) (image formats.Image, _ error) {
	for _, info := range tensors {
		image.Offsets = append(image.Offsets, image.Size)
		image.Size += info.Size() + 5
	}
	image.Frame = func(crcs []uint32) (patches []formats.Patch) {
		for i, crc := range crcs {
			patches = append(patches, formats.Patch{Offset: image.Offsets[i] + tensors[i].Size(), Data: binary.LittleEndian.AppendUint32([]byte{'#'}, crc)})
		}
		return patches
	}
	return image, nil
}

// newPlan splits padded matrices by column over a file for each rank. The source's last row of each
// matrix is unused, and its storages have CRCs. damage flips a bit of the source after they are taken.
func newPlan(t *testing.T, seed uint64, damage ...int) *shard.Plan {
	t.Helper()
	const storageSize = (rows + 1) * columns
	data := make([]byte, parameters*storageSize)
	_, _ = rand.NewChaCha8([32]byte{byte(seed)}).Read(data)
	var storages []tensor.Storage
	for p := range parameters {
		storages = append(storages, tensor.Storage{Offset: int64(p * storageSize), Size: storageSize, CRC32: crc32.ChecksumIEEE(data[p*storageSize:][:storageSize])})
	}
	for _, at := range damage {
		data[at] ^= 1
	}
	path := filepath.Join(t.TempDir(), "source")
	ok(t, os.WriteFile(path, data, 0o444))
	pool := files.NewPool(os.O_RDONLY)
	t.Cleanup(func() { pool.Close() })

	values, shape := shard.Values{}, tensor.Shape{rows, columns}
	for p := range parameters {
		info := tensor.Info{Name: string(rune('a' + p)), DType: tensor.U8, Shape: shape}
		values[info.Name] = shard.StoredView(tensor.View{Info: info, File: must(pool.Open(path)), Offset: storages[p].Offset, Strides: shape.Strides(), Storage: &storages[p]})
	}
	planned := []shard.File{shard.TextFile(marker, []byte("release"))}
	for rank := range ranks {
		var placements []shard.Placement
		for _, name := range slices.Sorted(maps.Keys(values)) {
			placements = append(placements, shard.Placement{Name: name, Expr: shard.SplitUneven(shard.Pad(shard.Param(name, shape), 0, rows+2), 1, rank, ranks, 1)})
		}
		planned = append(planned, must(values.File("release/rank"+string(rune('0'+rank))+"/weights", placements, checksummedImage)))
	}
	return must(shard.NewPlan(values, planned))
}

func options(d disk) Options {
	return Options{Manifest: manifest.Manifest{Layout: "test", Marker: marker}, Workers: 2, disk: d, checkpointEvery: 200 * time.Microsecond}
}

func resuming(o Options) Options {
	o.Resume = true
	return o
}

// contents returns the files of an output by name, without any staging.
func contents(t *testing.T, dir string) map[string]string {
	t.Helper()
	found := map[string]string{}
	_ = fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, err error) error {
		if name == insideName {
			return fs.SkipDir
		}
		if err == nil && !entry.IsDir() {
			found[name] = string(must(os.ReadFile(filepath.Join(dir, name))))
		}
		return nil
	})
	return found
}

// undisturbed returns what a plan writes when nothing goes wrong.
func undisturbed(t *testing.T, plan *shard.Plan) map[string]string {
	t.Helper()
	dst := filepath.Join(t.TempDir(), "out")
	must(Run(t.Context(), plan, dst, options(newFaultyDisk(never))))
	return contents(t, dst)
}

func checkFinished(t *testing.T, dst string, want map[string]string) {
	t.Helper()
	if diff := cmp.Diff(want, contents(t, dst)); diff != "" {
		t.Fatalf("the output differs: %.500s", diff)
	}
	if exists(dst+besideSuffix) || exists(filepath.Join(dst, insideName)) {
		t.Fatal("the staging is left")
	}
}

const never = 1 << 30

// A faultyDisk fails one call or, once dead, all from that one on. It can also forget what was
// written but not synced, as a crash does.
type faultyDisk struct {
	osDisk
	failAt int
	die    bool
	// onCall, if set, runs before each call.
	onCall func(call int)

	state    sync.Mutex
	calls    int
	unsynced map[string][]extent
}

func newFaultyDisk(failAt int) *faultyDisk {
	return &faultyDisk{osDisk: osDisk{noSync: true}, failAt: failAt, unsynced: map[string][]extent{}}
}

func (d *faultyDisk) call(path string, do func() error) error {
	d.state.Lock()
	defer d.state.Unlock()
	if d.calls++; d.onCall != nil {
		d.onCall(d.calls)
	}
	if d.calls == d.failAt || d.die && d.calls > d.failAt {
		return &fs.PathError{Op: "injected", Path: path, Err: syscall.ENOSPC}
	}
	return do()
}

func (d *faultyDisk) failed() bool {
	d.state.Lock()
	defer d.state.Unlock()
	return d.calls >= d.failAt
}

func (d *faultyDisk) mkdirAll(path string) error {
	return d.call(path, func() error { return d.osDisk.mkdirAll(path) })
}

func (d *faultyDisk) removeAll(path string) error {
	return d.call(path, func() error { return d.osDisk.removeAll(path) })
}

func (d *faultyDisk) removeEmpty(path string) error {
	return d.call(path, func() error { return d.osDisk.removeEmpty(path) })
}

func (d *faultyDisk) create(path string, size int64) error {
	return d.call(path, func() error { return d.osDisk.create(path, size) })
}

func (d *faultyDisk) writeAt(path string, data []byte, offset int64) error {
	time.Sleep(10 * time.Microsecond) // lets checkpoints fall between jobs
	return d.call(path, func() error {
		d.unsynced[path] = append(d.unsynced[path], extent{offset, offset + int64(len(data))})
		return d.osDisk.writeAt(path, data, offset)
	})
}

func (d *faultyDisk) sync(path string) error {
	return d.call(path, func() error { delete(d.unsynced, path); return nil })
}

func (d *faultyDisk) rename(from, to string) error {
	return d.call(from, func() error {
		for path, extents := range maps.Clone(d.unsynced) {
			if below, err := filepath.Rel(from, path); err == nil && filepath.IsLocal(below) {
				delete(d.unsynced, path)
				d.unsynced[filepath.Join(to, below)] = extents
			}
		}
		return d.osDisk.rename(from, to)
	})
}

// crash puts zeros where unsynced data was.
func (d *faultyDisk) crash(t *testing.T) {
	t.Helper()
	d.state.Lock()
	defer d.state.Unlock()
	for path, extents := range d.unsynced {
		if file, err := os.OpenFile(path, os.O_WRONLY, 0); err == nil {
			for _, e := range extents {
				must(file.WriteAt(make([]byte, e.end-e.start), e.start))
			}
			file.Close()
		}
	}
}

// cancelAt returns a context that ends at one of a disk's calls.
func cancelAt(t *testing.T, d *faultyDisk, at int) context.Context {
	ctx, cancel := context.WithCancel(t.Context())
	d.onCall = func(call int) {
		if call == at {
			cancel()
		}
	}
	return ctx
}
