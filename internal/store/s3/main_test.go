package s3

import (
	"testing"

	"github.com/moeckpt/moeckpt/internal/fixtures"
)

func TestMain(m *testing.M) { fixtures.Main(m) }
