// Loads input rows with $readmemh, from +rows=FILE or stdin, and prints each with the unit's result.
//
//   iverilog -o dot.vvp dot_tb.v nvfp4_dot.v
//   OP=dot/e2m1/e2m1/blackwell-fp4/e4m3fn-per-16/k64
//   fpsim gen $OP | vvp dot.vvp | fpsim verify $OP
module dot_tb;
    parameter MAX_ROWS = 1 << 14;
    localparam A_AT = 0, B_AT = 64, A_SCALES_AT = 128, B_SCALES_AT = 132, C_AT = 136, WORDS = 137;

    reg  [    31:0] words[0:MAX_ROWS*WORDS-1];
    reg  [8*1024:1] path;
    reg  [   255:0] a, b;
    reg  [    31:0] a_scales, b_scales, c;
    wire [    31:0] out;
    integer         at, i;

    nvfp4_dot dut (a, b, a_scales, b_scales, c, out);

    initial begin
        $display("// supports: dot/e2m1/e2m1/blackwell-fp4/e4m3fn-per-16/k64");
        if (!$value$plusargs("rows=%s", path)) path = "/dev/stdin";
        $readmemh(path, words);
        // Words past the end of the file stay unknown.
        for (at = 0; ^words[at] !== 1'bx; at = at + WORDS) begin
            for (i = 0; i < 64; i = i + 1) begin
                a[4*i+:4] = words[at+A_AT+i];
                b[4*i+:4] = words[at+B_AT+i];
            end
            for (i = 0; i < 4; i = i + 1) begin
                a_scales[8*i+:8] = words[at+A_SCALES_AT+i];
                b_scales[8*i+:8] = words[at+B_SCALES_AT+i];
            end
            c = words[at+C_AT];
            #1;
            for (i = A_AT; i < A_SCALES_AT; i = i + 1) $write("%h ", words[at+i][3:0]);
            for (i = A_SCALES_AT; i < C_AT; i = i + 1) $write("%h ", words[at+i][7:0]);
            $display("%h %h", c, out);
        end
    end
endmodule
