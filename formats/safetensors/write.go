package safetensors

import (
	"cmp"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"unicode/utf8"

	"github.com/moeckpt/moeckpt/formats"
	"github.com/moeckpt/moeckpt/tensor"
)

// entry is a tensor as the header spells it.
type entry struct {
	DType   string   `json:"dtype"`
	Shape   []int    `json:"shape"`
	Offsets [2]int64 `json:"data_offsets"`
}

// Image lays out a file. Wider dtypes go first, which aligns every tensor without leaving holes;
// otherwise the data keeps the order given. Nil metadata is left out, and an empty map is written.
func Image(tensors []tensor.Info, metadata map[string]string) (formats.Image, error) {
	members := make(map[string]any, len(tensors)+1)
	if metadata != nil {
		members[metadataKey] = metadata
	}
	offsets := make([]int64, len(tensors))
	var end int64
	for _, i := range widestFirst(tensors) {
		t := tensors[i]
		if err := checkNew(t, members); err != nil {
			return formats.Image{}, fmt.Errorf("%q: %w", t.Name, err)
		}
		offsets[i] = end
		end += t.Size()
		members[t.Name] = entry{t.DType.String(), append([]int{}, t.Shape...), [2]int64{offsets[i], end}}
	}
	text, err := json.Marshal(members)
	if err != nil {
		return formats.Image{}, err
	}
	for len(text)%8 != 0 {
		text = append(text, ' ')
	}
	if len(text) > maxHeaderSize || len(members)+len(metadata) > maxKeys {
		return formats.Image{}, fmt.Errorf("%d tensors are too many for one safetensors header; use more files", len(tensors))
	}
	image := formats.Plain(append(binary.LittleEndian.AppendUint64(nil, uint64(len(text))), text...))
	for i := range offsets {
		offsets[i] += image.Size
	}
	image.Offsets = offsets
	image.Size += end
	return image, nil
}

func widestFirst(tensors []tensor.Info) []int {
	order := make([]int, len(tensors))
	for i := range order {
		order[i] = i
	}
	slices.SortStableFunc(order, func(a, b int) int { return cmp.Compare(tensors[b].DType.Size(), tensors[a].DType.Size()) })
	return order
}

func checkNew(t tensor.Info, members map[string]any) error {
	switch {
	case t.Name == metadataKey || !utf8.ValidString(t.Name):
		return errors.New("safetensors cannot hold a tensor of this name")
	case members[t.Name] != nil:
		return errors.New("is listed twice")
	case t.DType == 0:
		return errors.New("has no dtype")
	}
	return t.Shape.Check()
}
