package layouts

import (
	"fmt"
	"slices"
	"strings"
	"sync"
)

var registry struct {
	sync.RWMutex
	layouts []Layout
}

// Register makes a layout available by name and to detection. It panics if the name is taken.
func Register(layout Layout) {
	registry.Lock()
	defer registry.Unlock()
	for _, other := range registry.layouts {
		if strings.EqualFold(other.Name(), layout.Name()) {
			panic("layouts: " + layout.Name() + " is registered twice")
		}
	}
	registry.layouts = append(registry.layouts, layout)
}

// All returns the registered layouts, in the order of their registration.
func All() []Layout {
	registry.RLock()
	defer registry.RUnlock()
	return slices.Clone(registry.layouts)
}

// Lookup finds a layout by its name, in any letter case. The error lists the others as valid too.
func Lookup(name string, others ...string) (Layout, error) {
	var names []string
	for _, layout := range All() {
		if strings.EqualFold(layout.Name(), name) {
			return layout, nil
		}
		names = append(names, layout.Name())
	}
	return nil, fmt.Errorf("unknown layout %q; valid: %s, or a rule file ending in .yaml", name, strings.Join(append(names, others...), " "))
}
