package torchzip

import (
	"archive/zip"
	"bytes"
	"fmt"
	"io"
	"testing"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/formats/internal/testfile"
	"github.com/moeckpt/moeckpt/formats/pickle"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

func stateDictImage(tensors []tensor.Info) formats.Image {
	dict := &pickle.Dict{}
	for i, info := range tensors {
		dict.Add(info.Name, Tensor(i))
	}
	return must.Get(Image(pickle.OrderedDict(dict), tensors))
}

// checkImage reads an image with our reader and with archive/zip, which also checks the CRCs.
func checkImage(t *testing.T, tensors []tensor.Info, data [][]byte) {
	t.Helper()
	image := stateDictImage(tensors)
	f := testfile.Render(t, image, tensors, data)
	views := viewsIn(must.Get(Read(f)))
	entries := must.Get(zip.NewReader(f, f.Size())).File
	if len(entries) != smallEntries+len(tensors) {
		t.Fatalf("archive/zip finds %d entries", len(entries))
	}
	for _, e := range entries[:smallEntries] {
		must.Get(io.ReadAll(must.Get(e.Open())))
	}
	for i, info := range tensors {
		v, e := views[info.Name], entries[smallEntries+i]
		if v.DType != info.DType || !v.Shape.Equal(info.Shape) || !v.Contiguous() || v.Offset != image.Offsets[i] || v.Offset%64 != 0 {
			t.Fatalf("%s was read as %v %v at %d", info.Name, v.DType, v.Shape, v.Offset)
		}
		if must.Get(e.DataOffset()) != v.Offset || e.UncompressedSize64 != uint64(info.Size()) {
			t.Fatalf("%s: archive/zip finds it elsewhere", info.Name)
		}
		if i < len(data) && data[i] != nil && !bytes.Equal(must.Get(io.ReadAll(must.Get(e.Open()))), data[i]) {
			t.Errorf("%s: archive/zip reads other bytes", info.Name)
		}
	}
}

func TestImageOfEveryDType(t *testing.T) {
	tensors, data := testfile.EveryDType()
	checkImage(t, tensors, data)
}

func TestImageAround4GiB(t *testing.T) {
	sizes := []int{1<<31 - 1, 3 << 30, 1<<32 - 2, 1<<32 - 1, 1 << 32, 21 << 30}
	// These put the next header, and then the directory, on each side of the edge.
	start := int(stateDictImage(bigThenSmall(1 << 32)).Offsets[0])
	for _, gap := range []int{0, 1, 2, 63, 64, 65, 66, 67, 68, 69} {
		sizes = append(sizes, 1<<32-start-gap)
	}
	for _, size := range sizes {
		checkImage(t, bigThenSmall(size), [][]byte{nil, []byte("abc")})
	}
}

func bigThenSmall(size int) []tensor.Info {
	return []tensor.Info{{Name: "big", DType: tensor.U8, Shape: tensor.Shape{size}}, {Name: "small", DType: tensor.U8, Shape: tensor.Shape{3}}}
}

func manyTensors(count int) []tensor.Info {
	tensors := make([]tensor.Info, count)
	for i := range tensors {
		tensors[i] = tensor.Info{Name: fmt.Sprintf("decoder.layers.%d.mlp.experts.linear_fc1.weight", i), DType: tensor.BF16, Shape: tensor.Shape{4, 7}}
	}
	return tensors
}

func TestImageOfOver65535Entries(t *testing.T) { checkImage(t, manyTensors(1<<16), nil) }

func TestImageRefuses(t *testing.T) {
	for want, root := range map[string]any{"is not in the value": nil, "tensor 1 of 1": Tensor(1), "cannot save a tensor.View": tensor.View{}} {
		_, err := Image(root, manyTensors(1))
		must.Fail(t, err, want)
	}
}

// BenchmarkImage lays out the files of a trillion-parameter model on 512 ranks.
func BenchmarkImage(b *testing.B) {
	tensors := manyTensors(500)
	b.ReportAllocs()
	for b.Loop() {
		for range 512 {
			stateDictImage(tensors)
		}
	}
}
