package safetensors

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"maps"
	"slices"
	"strings"
	"testing"

	reference "github.com/nlpodyssey/safetensors"

	"github.com/moeckpt/moeckpt/formats/internal/testfile"
	"github.com/moeckpt/moeckpt/internal/fixtures"
	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/tensor"
)

// checkAgainstReference reads a file with both our reader and another.
func checkAgainstReference(t *testing.T, f *testfile.File) {
	t.Helper()
	ours, theirs := must.Get(Read(f)), must.Get(reference.Deserialize(f.Bytes()))
	if len(ours.Tensors) != theirs.Len() {
		t.Fatalf("read %d tensors, want %d", len(ours.Tensors), theirs.Len())
	}
	for _, v := range ours.Tensors {
		want, ok := theirs.Tensor(v.Name)
		if !ok || v.DType.String() != want.DType().String() || fmt.Sprint(v.Shape) != fmt.Sprint(want.Shape()) ||
			!bytes.Equal(testfile.Elements(t, v), want.Data()) {
			t.Errorf("%s: the readers disagree", v.Name)
		}
	}
}

func TestReadFixtures(t *testing.T) {
	for _, name := range fixtures.Glob(t, "hf/[gmq]*/*.safetensors") {
		checkAgainstReference(t, testfile.Load(t, fixtures.Path(t, name)))
	}
	fp8 := must.Get(Read(testfile.Load(t, fixtures.Path(t, "hf/deepseek_v3-fp8/model.safetensors"))))
	if !slices.ContainsFunc(fp8.Tensors, func(v tensor.View) bool { return v.DType == tensor.F8E4M3 }) {
		t.Error("found no FP8 tensor")
	}
}

func TestImageRoundTrip(t *testing.T) {
	tensors, data := testfile.EveryDType()
	tensors[0].Name = "a \"größe\"\n<\\>"
	for _, metadata := range []map[string]string{nil, {}, {"format": "pt", "é\t": "\""}} {
		header := must.Get(Read(testfile.Render(t, must.Get(Image(tensors, metadata)), tensors, data)))
		if !maps.Equal(header.Metadata, metadata) || (header.Metadata == nil) != (metadata == nil) {
			t.Errorf("metadata is %#v, want %#v", header.Metadata, metadata)
		}
		if len(header.Tensors) != len(tensors) {
			t.Fatalf("read %d tensors, want %d", len(header.Tensors), len(tensors))
		}
		for _, v := range header.Tensors {
			i := slices.IndexFunc(tensors, func(info tensor.Info) bool { return info.Name == v.Name })
			if v.DType != tensors[i].DType || !v.Shape.Equal(tensors[i].Shape) || !bytes.Equal(testfile.Elements(t, v), data[i]) {
				t.Errorf("%s changed", v.Name)
			}
			if v.Offset%int64(v.DType.Size()) != 0 {
				t.Errorf("%s is misaligned at %d", v.Name, v.Offset)
			}
		}
	}
}

func TestImageSuitsAnotherReader(t *testing.T) {
	tensors, data := testfile.EveryDType()
	for i := range tensors {
		if tensors[i].DType.Size() == 1 { // it has no FP8
			tensors[i].DType = tensor.U8
		}
	}
	checkAgainstReference(t, testfile.Render(t, must.Get(Image(tensors, map[string]string{"format": "pt"})), tensors, data))
}

func TestImageRefuses(t *testing.T) {
	good := tensor.Info{Name: "a", DType: tensor.U8}
	for want, bad := range map[string]tensor.Info{
		"listed twice": good,
		"of this name": {Name: metadataKey, DType: tensor.U8},
		"no dtype":     {Name: "b"},
		"negative":     {Name: "b", DType: tensor.U8, Shape: tensor.Shape{-1}},
	} {
		_, err := Image([]tensor.Info{good, bad}, nil)
		must.Fail(t, err, want)
	}
}

func file(header string, dataSize int) string {
	return string(binary.LittleEndian.AppendUint64(nil, uint64(len(header)))) + header + strings.Repeat("x", dataSize)
}

func entryAt(name string, begin, end int) string {
	return fmt.Sprintf(`%q:{"dtype":"U8","shape":[%d],"data_offsets":[%d,%d]}`, name, end-begin, begin, end)
}

var badFiles = map[string]string{
	"FILE: is an empty file":                   "",
	"is a Git LFS pointer":                     "version https://git-lfs.github.com/spec/v1\noid sha256:00",
	"is an HTML page":                          "\n<!DOCTYPE html><html>",
	`is text that begins "Entry not found"`:    "Entry not found\n",
	"is a compressed archive":                  "\x1f\x8b\x08\x00\x00\x00\x00\x00\x00\x03",
	"is a GGUF file":                           "GGUF\x03\x00\x00\x00\x23\x01",
	"is a legacy torch file":                   "\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.\x80\x02",
	"is a torch.save zip, not a safetensors":   "PK\x03\x04\x00\x00\x08\x08\x00\x00",
	"starts with zeros":                        strings.Repeat("\x00", 100),
	"the limit is 100000000":                   "\xff\xff\xff\xff\xff\xff\xff\xff{}",
	"cut short: has 3 bytes, header needs 8":   "\x02\x00\x00",
	"cut short: has 9 bytes, header needs 10":  file("{}", 0)[:9],
	"cut short: has 64 bytes, header needs 65": file("{"+entryAt("a", 0, 4)+"}", 3),
	"accounts for only 65":                     file("{"+entryAt("a", 0, 4)+"}", 5),
	`lists "a" twice`:                          file("{"+entryAt("a", 0, 4)+","+entryAt("a", 4, 8)+"}", 8),
	`"b": its data overlaps that of "a"`:       file("{"+entryAt("a", 0, 4)+","+entryAt("b", 3, 8)+"}", 8),
	"1 bytes before its data":                  file("{"+entryAt("a", 1, 4)+"}", 4),
	"F32 [2] takes 8 bytes":                    file(`{"a":{"dtype":"F32","shape":[2],"data_offsets":[0,4]}}`, 4),
	"more than 2^48":                           file(`{"a":{"dtype":"U8","shape":[4294967296,4294967296],"data_offsets":[0,0]}}`, 0),
	"want a whole number":                      file(`{"a":{"dtype":"U8","shape":[-1],"data_offsets":[0,0]}}`, 0),
	`unknown dtype "C64"`:                      file(`{"a":{"dtype":"C64"}}`, 0),
	"needs a dtype, a shape":                   file(`{"a":{"dtype":"U8"}}`, 0),
	"unknown or repeated":                      file(`{"a":{"shape":[],"shape":[1]}}`, 0),
	"want a string":                            file(`{"__metadata__":{"a":1}}`, 0),
	"want a valid string":                      file(`{"\q":{}}`, 0),
	"want the end":                             file(`{} {}`, 0),
	"not UTF-8":                                file("{\"\xff\":{}}", 0),
}

func TestReadRefuses(t *testing.T) {
	for want, data := range badFiles {
		_, err := Read(testfile.New([]byte(data)))
		must.Fail(t, err, want)
	}
}

func FuzzRead(f *testing.F) {
	f.Add([]byte(file(`{ "__metadata__": {"k": "\u00e9"}, `+entryAt("a", 0, 4)+","+entryAt("b", 4, 4)+"} ", 4)))
	for _, data := range badFiles {
		f.Add([]byte(data))
	}
	f.Fuzz(func(t *testing.T, data []byte) {
		if header, err := Read(testfile.New(data)); err == nil {
			for _, v := range header.Tensors {
				testfile.CheckBounds(t, v)
			}
		}
	})
}

// BenchmarkRead has as many tensors as a trillion-parameter FP8 model.
func BenchmarkRead(b *testing.B) {
	tensors := make([]tensor.Info, 140_000)
	for i := range tensors {
		tensors[i] = tensor.Info{Name: fmt.Sprintf("model.layers.%d.mlp.experts.%d.up_proj.weight", i/384, i%384), DType: tensor.F8E4M3, Shape: tensor.Shape{2048, 7168}}
	}
	f := testfile.Render(b, must.Get(Image(tensors, nil)), tensors, nil)
	for b.Loop() {
		must.Get(Read(f))
	}
}
