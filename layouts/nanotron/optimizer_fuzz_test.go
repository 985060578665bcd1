package nanotron_test

import (
	"hash/crc32"
	"path/filepath"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/formats/torchzip"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

// slots lists where each value lies that is inside another, and each key.
func slots(value any) (all []*any) {
	if dict, ok := value.(*pickle.Dict); ok {
		for i := range dict.Entries {
			all = append(append(all, &dict.Entries[i].Key, &dict.Entries[i].Value), slots(dict.Entries[i].Value)...)
		}
	} else if items, ok := pickle.AsSlice(value); ok {
		for i := range items {
			all = append(append(all, &items[i]), slots(items[i])...)
		}
	}
	return all
}

// editSaved writes a torch.save file anew. The edit gets its slots, in which tensors are numbers of blocks.
func editSaved(t *testing.T, dir, name string, edit func(slots []*any, blocks []tensor.Block)) {
	root := must.Get(torchzip.Read(openFile(t, dir, name)))
	var infos []tensor.Info
	var blocks []tensor.Block
	for _, slot := range slots(root) {
		if view, ok := (*slot).(tensor.View); ok {
			*slot = torchzip.Tensor(len(blocks))
			infos, blocks = append(infos, tensor.Info{DType: view.DType, Shape: view.Shape}), append(blocks, must.Get(shard.Load(shard.StoredView(view), view.DType)))
		}
	}
	edit(slots(root), blocks)
	image, err := torchzip.Image(root, infos)
	if err != nil {
		t.Skip("no pickle can hold the edit: ", err)
	}
	data, sums := make([]byte, image.Size), make([]uint32, len(blocks))
	for i, block := range blocks {
		copy(data[image.Offsets[i]:], block.Data)
		sums[i] = crc32.ChecksumIEEE(block.Data)
	}
	for _, patch := range image.Frame(sums) {
		copy(data[patch.Offset:], patch.Data)
	}
	write(t, filepath.Join(dir, name), string(data))
}

func FuzzOptimizerFiles(f *testing.F) {
	junk := []any{nil, -1, 0, 1 << 62, 0.5, "x", "params", true, &pickle.List{}, &pickle.Dict{}, pickle.Tuple{1, 2, 3}, pickle.Tuple{pickle.Tuple{}}}
	files := []string{firstRank, strings.Replace(firstRank, "dp-0", "dp-1", 1), "lr_scheduler/lr_scheduler_pp-0-of-1_tp-0-of-2_exp-0-of-1.pt"}
	for seed := range uint8(12) {
		f.Add(seed, uint16(seed)*5003, seed)
	}
	f.Fuzz(func(t *testing.T, file uint8, slot uint16, kind uint8) {
		dir := fixtures.Copy(t, zero1)
		editSaved(t, dir, files[int(file)%len(files)], func(all []*any, _ []tensor.Block) { *all[int(slot)%len(all)] = junk[int(kind)%len(junk)] })
		options := on(1, 2, 1)
		options.DryRun = true
		if _, err := reshard(t, dir, options); err != nil && (!strings.Contains(err.Error(), dir) || !strings.Contains(err.Error(), "--weights-only")) {
			t.Errorf("the error does not name the checkpoint and --weights-only: %v", err)
		}
	})
}

func TestRanksAtDifferentStepsAreRefused(t *testing.T) {
	dir := fixtures.Copy(t, zero1)
	editSaved(t, dir, firstRank, func(_ []*any, blocks []tensor.Block) {
		for _, block := range blocks {
			if len(block.Shape) == 0 {
				copy(block.Data, []byte{0, 0, 0, 0x40}) // 2.0
			}
		}
	})
	_, err := reshard(t, dir, on(1, 1, 1))
	must.Fail(t, err, "is at step 3, but at 2 on another rank", "--weights-only")
}
