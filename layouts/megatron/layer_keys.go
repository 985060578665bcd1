package megatron

import (
	"fmt"
	"strings"

	"github.com/moeckpt/moeckpt/layouts/megatron/internal/args"
)

// In torch_dist, layers that are all alike are stacked on an axis, unless the run lists which have
// experts, as slime's scripts do. The flags of the run that loads decide, whatever is stored.

// The values of --layer-keys.
const (
	stackedKeys  = "stacked"
	numberedKeys = "numbered"
)

func (p *plan) layerAxis() bool { return p.arch.StacksLayers() && !p.dialect.Numbered }

func (p *plan) chooseLayerKeys(asked string) error {
	switch style := strings.ToLower(asked); {
	case style == "":
	case style != stackedKeys && style != numberedKeys:
		return fmt.Errorf("unknown --layer-keys %q; valid: %s %s", asked, stackedKeys, numberedKeys)
	case style == stackedKeys && !p.arch.StacksLayers():
		return fmt.Errorf("--layer-keys %s needs layers that are all alike, and this model's are not; valid: %s", stackedKeys, numberedKeys)
	default:
		p.dialect.Numbered = style == numberedKeys
	}
	return nil
}

// describeLayerKeys makes Megatron look for numbered layers where it would not.
func (p *plan) describeLayerKeys(s *args.Settings) {
	if p.dialect.Dist && p.dialect.Numbered && p.arch.StacksLayers() {
		s.Add("moe_layer_freq", p.arch.Sparse())
		p.comment("Keep --moe-layer-freq a list: it makes Megatron look for numbered layers.")
	}
}
