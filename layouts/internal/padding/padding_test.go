package padding_test

import (
	"encoding/binary"
	"slices"
	"testing"

	"github.com/moeckpt/moeckpt/layouts/internal/padding"
	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func column(t *testing.T, values ...float32) shard.Value {
	data, err := binary.Append(nil, binary.LittleEndian, values)
	if err != nil {
		t.Fatal(err)
	}
	return shard.Constant(tensor.BlockOf(data, tensor.F32, tensor.Shape{len(values), 1}))
}

func TestFill(t *testing.T) {
	for _, c := range []struct {
		name, how string
		own, want []float32
		warns     bool
	}{
		{name: "none", want: []float32{0, 0}},
		{name: "mean", how: "Mean", want: []float32{3, 3, 3}},
		{name: "cut", own: []float32{7, 8, 9}, want: []float32{7, 8}},
		{name: "repeated", own: []float32{7, 8}, want: []float32{7, 8, 7, 8, 7}},
		{name: "no room", own: []float32{7, 8}, want: []float32{}},
		{name: "zeros are not trained", how: "mean", own: []float32{0, 0}, want: []float32{3}},
		{name: "trained rows win", how: "mean", own: []float32{0, 8}, want: []float32{0, 8}, warns: true},
	} {
		t.Run(c.name, func(t *testing.T) {
			embedding := model.Param{Role: model.Embedding}.String()
			m := &model.Model{Spec: &model.Spec{Hidden: 1, Vocab: 3, Tied: true}, Values: shard.Values{embedding: column(t, 1, 2, 6)}}
			if c.own != nil {
				m.Padding = map[model.Role]shard.Value{model.Embedding: column(t, c.own...)}
			}
			got := make([]float32, 3+len(c.want))
			fill, err := padding.Plan(m, len(got), c.how)
			if err != nil {
				t.Fatal(err)
			}
			fill.Values[embedding] = m.Values[embedding]
			padded, err := shard.Compose(fill.Expr(m.Spec, model.Embedding, len(got)), fill.Values)
			if err != nil {
				t.Fatal(err)
			}
			block, err := shard.Load(padded, tensor.F32)
			if err == nil {
				_, err = binary.Decode(block.Data, binary.LittleEndian, got)
			}
			if err != nil || !slices.Equal(got[3:], c.want) || len(fill.Warnings) > 0 != c.warns {
				t.Errorf("rows %v, warnings %q, error %v", got, fill.Warnings, err)
			}
		})
	}
}
