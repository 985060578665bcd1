package model

import (
	"cmp"
	"fmt"
	"slices"
	"strings"
	"sync"

	"github.com/moeckpt/moeckpt/internal/lists"
	"github.com/moeckpt/moeckpt/internal/pyjson"
)

// When several families can describe an architecture, the first in this order is chosen: the original
// families, those that the program registers, and the later built-in ones. Add a family at the end, and
// an export that worked without it still gives the family that it gave.
var (
	originalFamilies = []Family{mixtral, qwen2MoE, qwen3MoE, olmoe, deepseekV3, glm4MoE, gptOSS, llama4, longcatFlash, llamoe}
	laterFamilies    = []Family{
		llama, qwen2, qwen3,
		glm4MoELite, deepseekV2, minimaxM2, hyV3, dots1, exaoneMoE, solarOpen, qwen3VLMoE, glm4VMoE, kimiK25,
		qwen35MoEText, qwen35MoE, qwen35Text, qwen35, qwen3Next,
		deepseekV32, glmMoEDSA, deepseekV4,
		nemotronH,
		ernie45MoE, mimoV2Flash, gemma4Text, gemma4,
	}
)

var registry struct {
	sync.RWMutex
	original, registered, later []Family
}

func init() {
	registry.original, registry.later = lists.Convert(originalFamilies, prepared), lists.Convert(laterFamilies, prepared)
}

func prepared(family Family) Family {
	var err error
	if family.defaults, err = pyjson.Parse([]byte(cmp.Or(family.Defaults, "{}"))); err != nil {
		panic(fmt.Sprintf("model: the defaults of %s: %v", family.Name, err))
	}
	if family.Name == "" || family.Describe == nil {
		panic("model: a family needs a Name and a Describe function")
	}
	if len(family.ModelTypes) == 0 {
		family.ModelTypes = []string{family.Name}
	}
	return family
}

// Register adds a family. It replaces a built-in one of the same name, and takes its model types from any
// other. It panics if the declaration is malformed, or clashes so with one that was registered before.
func Register(family Family) {
	family = prepared(family)
	taken := func(modelType string) bool { return slices.Contains(family.ModelTypes, modelType) }
	overridden := func(builtIn []Family) (kept []Family) {
		for _, other := range builtIn {
			other.ModelTypes = slices.DeleteFunc(slices.Clone(other.ModelTypes), taken)
			if other.Name != family.Name && len(other.ModelTypes) > 0 {
				kept = append(kept, other)
			}
		}
		return kept
	}
	registry.Lock()
	defer registry.Unlock()
	for _, other := range registry.registered {
		if other.Name == family.Name || slices.ContainsFunc(other.ModelTypes, taken) {
			panic("model: " + family.Name + " is registered twice")
		}
	}
	registry.original, registry.later = overridden(registry.original), overridden(registry.later)
	registry.registered = append(registry.registered, family)
}

// Families returns the built-in and registered families, sorted by name.
func Families() []Family {
	families := byPrecedence()
	slices.SortFunc(families, func(a, b Family) int { return strings.Compare(a.Name, b.Name) })
	return families
}

func byPrecedence() []Family {
	registry.RLock()
	defer registry.RUnlock()
	return slices.Concat(registry.original, registry.registered, registry.later)
}

// firstFamily returns a copy of the first family, by precedence, that matches, or nil.
func firstFamily(matches func(*Family) bool) *Family {
	registry.RLock()
	defer registry.RUnlock()
	for _, families := range [][]Family{registry.original, registry.registered, registry.later} {
		for i := range families {
			if matches(&families[i]) {
				return new(families[i])
			}
		}
	}
	return nil
}
