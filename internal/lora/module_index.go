package lora

import (
	"fmt"
	"regexp"
	"strconv"
	"strings"

	"github.com/moeckpt/moeckpt/model"
	"github.com/moeckpt/moeckpt/shard"
)

// moduleIndex finds a model's tensors by the names that transformers gives them in memory, which peft saves.
// Those may lack or add wrappers, and have the experts stacked or not, unlike the published names.
type moduleIndex struct {
	values shard.Values
	// form is that of the published experts.
	form model.ExpertForm
	// exact and bare hold the tensors by name, and by bareName. A bare name of two tensors is nil.
	exact, bare map[string]func() shard.Expr
}

var (
	wrappers   = regexp.MustCompile(`^((model|language_model|backbone)\.)+`)
	mlpAliases = strings.NewReplacer(".block_sparse_moe.", ".mlp.")
)

func bareName(name string) string { return mlpAliases.Replace(wrappers.ReplaceAllString(name, "")) }

func newModuleIndex(m *model.Model) *moduleIndex {
	x := &moduleIndex{values: m.Values, exact: map[string]func() shard.Expr{}, bare: map[string]func() shard.Expr{}}
	if m.Spec != nil {
		var published model.Names // Without a config, the usual names.
		if m.Config != nil {
			published, _ = m.Config.Names() // A config that gave a Spec has a family.
		}
		x.form = published.Experts
		for _, names := range append([]model.Names{published}, published.Variants...) {
			single := names
			single.Experts = model.PerExpert
			for _, names := range []model.Names{names, names.Fused(), single} {
				x.addAll(m.Spec, names)
			}
		}
	}
	carried := map[string]bool{}
	for _, name := range m.Carried {
		expr := func() shard.Expr { return shard.Param(name, m.Values[name].Shape()) }
		if bare := bareName(name); carried[bare] {
			x.bare[bare] = nil
		} else if x.bare[bare] == nil {
			x.bare[bare], carried[bare] = expr, true
		}
		x.exact[name] = expr
	}
	return x
}

func (x *moduleIndex) addAll(spec *model.Spec, names model.Names) {
	for t := range names.Tensors(spec) {
		if t.Presence != model.Required || x.exact[t.Name] != nil {
			continue
		}
		x.exact[t.Name] = func() shard.Expr { return t.PlacementsIn(nil)[0].Expr }
		if bare := bareName(t.Name); x.bare[bare] == nil {
			x.bare[bare] = x.exact[t.Name]
		}
	}
}

// whole returns a tensor as it is published.
func (x *moduleIndex) whole(name string) (shard.Expr, bool) {
	for _, expr := range []func() shard.Expr{x.exact[name], x.bare[bareName(name)]} {
		if expr != nil {
			return expr(), true
		}
	}
	if module, leaf, found := strings.Cut(name, "experts."); found {
		return x.stackCarried(module+"experts.", leaf)
	}
	return shard.Expr{}, false
}

// usualExpertMatrices gives, for each stacked tensor, the ways in which one expert's share of it may be published.
var usualExpertMatrices = map[string][][]string{
	"gate_up_proj": {{"gate_proj", "up_proj"}, {"w1", "w3"}},
	"up_proj":      {{"up_proj"}},
	"down_proj":    {{"down_proj"}, {"w2"}},
}

// stackCarried stacks the experts of a family that is not known, by their usual names.
func (x *moduleIndex) stackCarried(module, leaf string) (shard.Expr, bool) {
	for _, matrices := range usualExpertMatrices[leaf] {
		var experts []shard.Expr
		for {
			expert, found := x.joined(module+strconv.Itoa(len(experts)), matrices)
			if !found {
				break
			}
			experts = append(experts, expert)
		}
		if experts != nil {
			return shard.Stack(experts...), true
		}
	}
	return shard.Expr{}, false
}

// joined returns the rows of some of a module's matrices, one after another.
func (x *moduleIndex) joined(module string, matrices []string) (shard.Expr, bool) {
	var rows []shard.Expr
	for _, matrix := range matrices {
		expr, found := x.whole(module + "." + matrix + ".weight")
		if !found {
			return shard.Expr{}, false
		}
		rows = append(rows, expr)
	}
	return shard.Concat(0, rows...), true
}

// stacked returns a tensor of stacked experts as [E, out, in].
func (x *moduleIndex) stacked(name string) (shard.Expr, error) {
	expr, found := x.whole(name)
	switch {
	case !found || len(expr.Shape()) != 3:
		return expr, NoModule(name)
	case x.values[expr.Names()[0]].Shape().Equal(expr.Shape()):
		return expr, fmt.Errorf("%s is stacked in a form that only a known family could explain", name)
	}
	if _, ok := expr.Rows(); !ok {
		expr = shard.Transpose(expr)
	}
	return expr, nil
}
