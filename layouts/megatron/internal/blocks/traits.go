package blocks

import (
	"maps"
	"slices"
	"strings"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/cond"
	"github.com/moeckpt/moeckpt/layouts/megatron/internal/grid"
	"github.com/moeckpt/moeckpt/model"
)

// This file gathers, for a whole architecture, what its kinds of block declare.

// variantKey chooses among the kinds of mixer that are not plain attention.
const variantKey = "experimental_attention_variant"

func (a *Reader) hasVariantOf(name model.BlockKind) bool {
	return slices.Contains(kinds[name].variants, a.Text(variantKey, ""))
}

func (a *Reader) refuseUnknownVariant() {
	var known []string
	for _, name := range slices.Sorted(maps.Keys(kinds)) {
		known = append(known, kinds[name].variants...)
	}
	if a.On(variantKey) && !slices.Contains(known, a.Text(variantKey, "")) {
		a.Reject(variantKey, "None or one of "+strings.Join(known, " ")+"; moeckpt cannot convert another kind of attention")
	}
}

// StacksLayers reports whether Megatron gives the tensors of torch_dist an axis of layers, as it does if all are alike.
func (arch *Architecture) StacksLayers() bool {
	return grid.AllEqual(arch.Sparse()) && !IsHybrid(arch.Spec) && !arch.sharesIndexers() && !arch.IsMiMo() && !slices.ContainsFunc(arch.kinds, func(k *kind) bool { return k.numbered })
}

// StartsNoStage says why layer i cannot be the first of a later pipeline stage, or returns "".
func (arch *Architecture) StartsNoStage(i int) string {
	for _, k := range arch.kinds {
		if k.startsNoStage != nil && k.startsNoStage(&arch.Layers[i]) != "" {
			return k.startsNoStage(&arch.Layers[i])
		}
	}
	return ""
}

// NeedsTE names a kind of block that the local layer spec lacks, or returns "".
func (arch *Architecture) NeedsTE() model.BlockKind {
	for _, name := range slices.Sorted(maps.Keys(arch.first)) {
		if kinds[name].needsTE {
			return name
		}
	}
	return cond.Pick[model.BlockKind](IsHybrid(arch.Spec), "layer of one block", "")
}

// LessOne lists the norms whose weights are plain in the model, and zero-centred in Megatron.
func (arch *Architecture) LessOne() []model.Param {
	if !arch.ZeroCentredNorms {
		return nil
	}
	return arch.params(func(k *kind) []model.Role { return k.lessOne })
}

// Rounded lists the parameters that may be published in F32, and that Megatron holds in the type of the other weights.
func (arch *Architecture) Rounded() []model.Param {
	return arch.params(func(k *kind) []model.Role { return k.rounded })
}

func (arch *Architecture) params(rolesOf func(*kind) []model.Role) (found []model.Param) {
	for _, k := range arch.kinds {
		for _, role := range rolesOf(k) {
			for i := range AllLayers(arch.Spec) {
				if p := (model.Param{Role: role, Layer: i}); arch.Has(p) {
					found = append(found, p)
				}
			}
		}
	}
	return found
}
