package shard_test

import (
	"bytes"
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/moeckpt/moeckpt/internal/must"
	"github.com/moeckpt/moeckpt/shard"
	"github.com/moeckpt/moeckpt/tensor"
)

func checkOutputs(t *testing.T, outputs [][]byte, layout []dense) {
	t.Helper()
	for i, d := range layout {
		if !bytes.Equal(outputs[i], d.bytes()) {
			t.Fatalf("tensor %d of shape %v is wrong", i, d.shape)
		}
	}
}

func TestAnyLayoutToAnyLayout(t *testing.T) {
	for seed := range uint64(1500) {
		r := rand.New(rand.NewPCG(seed, 1))
		shape := []int{1 + r.IntN(9), 1 + r.IntN(9)}
		if seed%5 == 0 {
			shape = append(shape, 1+r.IntN(4))
		}
		if seed%500 == 1 { // more than a window
			shape = []int{250 + r.IntN(50), 500 + r.IntN(200)}
		}
		var params []dense
		for id := range 4 {
			params = append(params, labelled(id+1, shape...))
		}
		values, _ := store(t, randomLayout(r, params))
		target := randomLayout(r, params)
		outputs, _ := execute(t, values, placementsOf(target), 4*tensor.Shape(shape).Elements()*(1+r.IntN(16))/8+4)
		checkOutputs(t, outputs, target)
		plan := must.Get(planFor(values, placementsOf(target)))
		outputs, _ = runJobs(t, plan, plan.GatheredJobs(allFiles, tensor.Shape(shape).Elements()+4))
		checkOutputs(t, outputs, target)

		for _, d := range target {
			composed, err := shard.Compose(d.expr, values)
			if err != nil {
				t.Fatalf("seed %d: %v", seed, err)
			}
			block := tensor.BlockOf(bytes.Repeat([]byte{0xff}, 4*len(d.labels)), tensor.U32, d.shape)
			if err := composed.Read(tensor.Whole(d.shape), block); err != nil || !bytes.Equal(block.Data, d.bytes()) {
				t.Fatalf("seed %d: reading a composed value of shape %v: %v", seed, d.shape, err)
			}
		}
	}
}

func TestBytesPassOnceInLargeCalls(t *testing.T) {
	gate, up := labelled(1, 256, 512), labelled(2, 256, 512)
	var columns []dense
	for rank := range 8 {
		columns = append(columns, slice(gate, 1, 64*rank, 64), slice(up, 1, 64*rank, 64))
	}
	forms := map[string][]dense{
		"whole":       {gate, up},
		"columns":     columns,
		"replicated":  {gate, up, gate, up},
		"transposed":  {transpose(concat(0, gate, up))},
		"interleaved": {transpose(interleave(0, gate, up))},
	}
	for from, source := range forms {
		for to, target := range forms {
			values, files := store(t, source)
			outputs, writes := execute(t, values, placementsOf(target), 16<<20)
			checkOutputs(t, outputs, target)
			var read, reads int
			for _, file := range files {
				read, reads = read+file.read, reads+file.calls
			}
			if read != 2*4*len(gate.labels) || reads > 48 || writes > 48 {
				t.Errorf("%s to %s: %d bytes in %d reads, %d writes", from, to, read, reads, writes)
			}
		}
	}
}

func TestAnInterleavedVectorIsReadInOneCall(t *testing.T) {
	values, files := store(t, []dense{interleave(0, labelled(1, 500), labelled(2, 500))})
	must.Get(shard.Load(values["p1"], tensor.U32))
	if files[0].calls != 1 {
		t.Errorf("%d reads", files[0].calls)
	}
}

func TestPlanRefusesLoss(t *testing.T) {
	p := labelled(1, 4, 6)
	values, _ := store(t, []dense{p})
	for want, placements := range map[string][]shard.Placement{
		"no place for all of p1": {{Name: "a", Expr: shard.Split(p.expr, 0, 0, 2)}, {Name: "b", Expr: shard.Split(p.expr, 1, 0, 2)}},
		"cannot hold":            {{Name: "a", Expr: p.expr, DType: tensor.U16}},
		"has no p9":              {{Name: "a", Expr: shard.Concat(0, p.expr, shard.Param("p9", p.shape))}},
		"want [6 4]":             {{Name: "a", Expr: shard.Param("p1", tensor.Shape{6, 4})}},
		"4 ranks do not divide":  {{Name: "a", Expr: shard.Transpose(shard.Split(p.expr, 1, 0, 4))}},
		"cannot be joined":       {{Name: "a", Expr: shard.Concat(0, p.expr, shard.Transpose(p.expr))}},
		"stored whole":           {{Name: "a", Expr: shard.Split(shard.Reshape(p.expr, tensor.Shape{24}), 0, 0, 2)}},
		"two files are named":    {{Name: "a", Expr: p.expr}, {Name: "a", Expr: p.expr}},
		"does not lie inside":    {{Name: "../a", Expr: p.expr}},
	} {
		if _, err := planFor(values, placements); err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestBindRefusesDoubt(t *testing.T) {
	p := shard.Param("p", tensor.Shape{4, 6})
	half := func(name string) *shard.Stored {
		return shard.StoredView(viewOf(name, tensor.U8, tensor.Shape{2, 6}, make([]byte, 12)))
	}
	rows := func(name string, start int) shard.Placement {
		return shard.Placement{Name: name, Expr: shard.Slice(p, 0, start, 2)}
	}
	for want, placements := range map[string][]shard.Placement{
		"gap in shape [4 6], at [3 0]": {rows("a", 0), rows("b", 1), rows("c", 1)},
		"overlap":                      {rows("a", 0), rows("b", 1), rows("c", 2)},
		"c has no place":               {rows("a", 0), rows("b", 2)},
		"d is missing":                 {rows("a", 0), rows("d", 2)},
		"shape [2 6], want [4 6]":      {{Name: "a", Expr: p}},
	} {
		var binder shard.Binder
		err := binder.Bind("rank", map[string]*shard.Stored{"a": half("a"), "b": half("b"), "c": half("c")}, placements)
		if err == nil {
			_, err = binder.Values()
		}
		if err == nil || !strings.Contains(err.Error(), want) {
			t.Errorf("got %v, want %q", err, want)
		}
	}
}

func TestSplitUneven(t *testing.T) {
	p := shard.Param("p", tensor.Shape{56})
	for ranks, sizes := range map[int][]int{3: {24, 16, 16}, 8: {8, 8, 8, 8, 8, 8, 8, 0}} {
		for rank, size := range sizes {
			if got := shard.SplitUneven(p, 0, rank, ranks, 8).Shape()[0]; got != size {
				t.Errorf("rank %d of %d has %d, want %d", rank, ranks, got, size)
			}
		}
	}
}

func TestReplicasAreCompared(t *testing.T) {
	p := labelled(1, 4, 6)
	changed := transpose(p)
	changed.labels[2*4+1]++
	values, _ := store(t, []dense{p, p, changed})
	var counts []int
	for _, replica := range shard.Replicas(values["p1"]) {
		d, err := replica.Compare()
		if err != nil || d.Count > 0 && (d.First[0] != 1 || d.First[1] != 2) {
			t.Fatalf("%+v, %v", d, err)
		}
		counts = append(counts, d.Count)
	}
	if len(counts) != 2 || counts[0] != 0 || counts[1] != 1 {
		t.Errorf("differences %v, want [0 1]", counts)
	}
}
