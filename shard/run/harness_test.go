package run

import (
	"encoding/binary"
	"hash/crc32"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"time"

	"github.com/google/go-cmp/cmp"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/internal/manifest"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/internal/store"
	"github.com/moeckpt/moeckpt/internal/store/storetest"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

const (
	marker            = "tracker"
	rows, columns     = 16, 64
	parameters, ranks = 6, 3
)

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
	must.OK(t, os.WriteFile(path, data, 0o444))
	pool := store.NewPool()
	t.Cleanup(func() { pool.Close() })

	values, shape := shard.Values{}, tensor.Shape{rows, columns}
	for p := range parameters {
		info := tensor.Info{Name: string(rune('a' + p)), DType: tensor.U8, Shape: shape}
		values[info.Name] = shard.StoredView(tensor.View{Info: info, File: must.Get(pool.Open(path)), Offset: storages[p].Offset, Strides: shape.Strides(), Storage: &storages[p]})
	}
	planned := []shard.File{shard.TextFile(marker, []byte("release"))}
	for rank := range ranks {
		var placements []shard.Placement
		for _, name := range slices.Sorted(maps.Keys(values)) {
			placements = append(placements, shard.Placement{Name: name, Expr: shard.SplitUneven(shard.Pad(shard.Param(name, shape), 0, rows+2), 1, rank, ranks, 1)})
		}
		planned = append(planned, must.Get(values.File("release/rank"+string(rune('0'+rank))+"/weights", placements, checksummedImage)))
	}
	return must.Get(shard.NewPlan(values, planned))
}

func options(s store.Store) Options {
	return Options{Manifest: manifest.Manifest{Layout: "test", Marker: marker}, Workers: 2, store: s, checkpointEvery: 200 * time.Microsecond}
}

func resuming(o Options) Options {
	o.Resume = true
	return o
}

// undisturbed returns what a plan writes when nothing goes wrong.
func undisturbed(t *testing.T, plan *shard.Plan) map[string]string {
	t.Helper()
	dst := filepath.Join(t.TempDir(), "out")
	must.Get(Run(t.Context(), plan, dst, options(quiet())))
	return storetest.Contents(dst)
}

func checkFinished(t *testing.T, dst string, want map[string]string) {
	t.Helper()
	if diff := cmp.Diff(want, storetest.Contents(dst)); diff != "" {
		t.Fatalf("the output differs: %.500s", diff)
	}
	if store.Exists(dst+store.BesideStaging) || store.Exists(store.Join(dst, store.InsideStaging)) {
		t.Fatal("the staging is left")
	}
}

// quiet returns the local store without faults, and without real syncs.
func quiet() store.Store { return new(storetest.Faults).Local() }

// failing returns the local store with a fault at one call.
func failing(at int) store.Store { return (&storetest.Faults{At: at}).Local() }
