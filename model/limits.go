package model

import (
	"fmt"
	"math"
)

// Limits on an architecture. They lie far above a trillion-parameter model, keep arithmetic inside
// an int, and bound the work that a hostile config can ask for.
const (
	MaxLayers = 1 << 10
	// MaxExperts bounds the experts of all layers together.
	MaxExperts = 1 << 18

	maxSize          = 1 << 22 // along one axis of a parameter
	maxLayerElements = 1 << 44
	maxLength        = 1 << 40 // of a sequence
)

func inRange(what string, value, least, most int) error {
	if value < least || value > most {
		return fmt.Errorf("%s is %d; want %d to %d", what, value, least, most)
	}
	return nil
}

func finite(what string, values ...float64) error {
	for _, value := range values {
		if !(value >= 0) || math.IsInf(value, 0) {
			return fmt.Errorf("%s is %v; want a finite number, not negative", what, value)
		}
	}
	return nil
}
